"""Finds out whether a candidate answers the requests that the live version answers."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from freshrank.clients.serving import ServingClient
from freshrank.evaluation.results import PROBE, Probe
from freshrank.records.interface import INTERFACE, Interface
from freshrank.records.signatures import DEFAULT, RANK

REPLAYED_ROWS = 20


def caller_changes(live: Path, candidate: Path, server: ServingClient, number: int) -> list[str]:
    """Replay the live export's requests against the candidate, which `server` has loaded as `number`.

    The two exports' descriptions put a refusal into words, and show the changes that would be misread without one.
    """
    old, new = (Interface.read(folder / INTERFACE) for folder in (live, candidate))
    probe, newer_probe = (Probe.read(folder / PROBE) for folder in (live, candidate))
    requests = [(DEFAULT, probe.inputs), *((RANK, each.inputs) for each in probe.rank[:1])]
    refusals = [server.refusal_of(_rows(inputs), f"/versions/{number}", name) for name, inputs in requests]
    changes = [*_inputs(old, new), *_types(probe, newer_probe), *_separators(old, new), *_outputs(old, new)]
    return changes or [f"change the requests that it refuses ({refusal:.200})" for refusal in refusals if refusal]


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
    def kind(value: object) -> str:
        return f"{len(value)} numbers" if isinstance(value, list) else "text" if isinstance(value, str) else "a number"

    for name, values in new.inputs.items():
        if name in old.inputs and kind(values[0]) != kind(old.inputs[name][0]):
            yield f"send {name} as {kind(values[0])}"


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
