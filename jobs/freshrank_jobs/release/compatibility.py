"""Finds out whether a version answers the requests that the live one answers, and makes up for it in a rollback."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from freshrank.clients.serving import STABLE, ServingClient
from freshrank.errors import DamagedError
from freshrank.evaluation.results import PROBE, Probe
from freshrank.lifecycle.versions import version_served_as
from freshrank.records.interface import DEFAULT, INTERFACE, RANK, Interface
from freshrank_client.version import LENIENT, lenient_label

REPLAYED_ROWS = 20


def caller_changes(live: Path, candidate: Path, server: ServingClient, number: int) -> list[str]:
    """Replay the live export's requests against the candidate, which `server` has loaded as `number`.

    The two exports' descriptions put a refusal into words, and show the changes that would be misread without one.
    """
    old, new = (Interface.read(folder / INTERFACE) for folder in (live, candidate))
    probe, newer_probe = (Probe.read(folder / PROBE) for folder in (live, candidate))
    requests = [(DEFAULT, probe.inputs), *((RANK, request.inputs) for request in probe.rank[:1])]
    refusals = [server.refusal_of(_rows(inputs), f"/versions/{number}", name) for name, inputs in requests]
    changes = [*_inputs(old, new), *_types(probe, newer_probe), *_separators(old, new), *_outputs(old, new)]
    return changes or [f"change the requests that it refuses ({refusal:.200})" for refusal in refusals if refusal]


def lenient_labels(labels: Mapping[str, int], stable: int | None, files: Callable[[int], Path]) -> dict[str, int]:
    """Return the labels that tell clients which inputs a request may lack, now that `stable` is to be live.

    `labels` are the servers' present ones. Going back gives a label to each input in which the two versions differ,
    since callers may have changed with the newer one. It stays until a release changes that input again.
    """
    lenient, before = {label for label in labels if label.startswith(LENIENT)}, labels.get(STABLE)
    if not (stable and before):
        return {}
    goes_back = version_served_as(stable) < version_served_as(before)
    if goes_back or (lenient and stable != before):
        with suppress(DamagedError):  # Lost files must not stop a rollback.
            changed = {lenient_label(column) for column, *_ in _forms(files(before)) ^ _forms(files(stable))}
            lenient = lenient | changed if goes_back else lenient - changed
    return dict.fromkeys(lenient, stable)


def _forms(export: Path) -> set[tuple[str, bool, str, bool]]:
    """Return each column that an export takes, whether `rank` needs it, its kind of value, and whether it is a list."""
    interface, values = Interface.read(export / INTERFACE), Probe.read(export / PROBE).inputs
    needed = interface.signatures.get(RANK, interface.inputs)
    return {
        (column, column in needed, _kind(values.get(name, [""])[0]), column in interface.separators)
        for inputs in interface.by_signature.values()
        for column, name in inputs.items()
    }


def _kind(value: object) -> str:
    return f"{len(value)} numbers" if isinstance(value, list) else "text" if isinstance(value, str) else "a number"


def _rows(columns: Mapping[str, list[Any]]) -> list[dict[str, Any]]:
    count = min(max(map(len, columns.values())), REPLAYED_ROWS)
    return [{name: values[at % len(values)] for name, values in columns.items()} for at in range(count)]


def _inputs(old: Interface, new: Interface) -> Iterator[str]:
    affected: dict[str, list[str]] = {}
    for signature, inputs in old.by_signature.items():
        if signature not in new.by_signature:
            yield f"call {RANK} in place of {signature}"
            continue
        before, after = set(inputs.values()), set(new.by_signature[signature].values())
        for verb, names in (("send", after - before), ("stop sending", before - after)):
            if names:
                affected.setdefault(f"{verb} {', '.join(sorted(names))}", []).append(signature)
    for change, signatures in affected.items():
        yield (
            change
            if len(signatures) == len(old.by_signature)
            else f"{change} (only if they call {' or '.join(signatures)})"
        )


def _types(old: Probe, new: Probe) -> Iterator[str]:
    for name, values in new.inputs.items():
        if name in old.inputs and _kind(values[0]) != _kind(old.inputs[name][0]):
            yield f"send {name} as {_kind(values[0])}"


def _separators(old: Interface, new: Interface) -> Iterator[str]:
    sent = {column for inputs in old.by_signature.values() for column in inputs}
    for column, separator in new.separators.items():
        if column in sent and old.separators.get(column, separator) != separator:
            yield f"join the items of {column} with {separator!r}"


def _outputs(old: Interface, new: Interface) -> Iterator[str]:
    if gone := [label for label in old.outputs if label not in new.outputs]:
        yield f"stop reading the score {', '.join(gone)}"
    elif old.outputs[0] != new.outputs[0]:
        yield f"expect the client's main score to be {new.outputs[0]}"
    if (len(old.outputs) == 1) != (len(new.outputs) == 1):
        form = "a bare number" if len(new.outputs) == 1 else f"an object with {', '.join(new.outputs)}"
        yield f"read each REST prediction as {form}"
