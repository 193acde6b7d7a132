"""Checks each prepared step against the CPU's, and times it beside PyTorch's."""

import argparse
import json
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from benchmarks.accelerator.bundle import Case, Workload

# How far the loss, and the table's change, may be from the float32 CPU step's. A GPU's float32 products are TF32.
TOLERANCES = {"float32": (0.001, 0.05), "bfloat16": (0.005, 0.15)}
OURS, ROUNDS, FEEDING_CORES = "freshrank", 3, 16
Figures = dict[str, float]


class Contender(Protocol):
    def step(self, number: int) -> float:
        """Take this one step, and return its loss."""

    def learn(self, steps: int) -> int:
        """Take at least so many steps, going round the batches. Wait for the last, and return how many they were."""

    def table(self, rows: NDArray[Any]) -> NDArray[Any]: ...


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="as `make accelerator-bundle` has filled it")
    parser.add_argument("--out", type=Path, help="where to write accelerator.json; by default, in that folder")
    parser.add_argument("--seconds", type=float, default=2, help="for each contender and round")
    parser.add_argument("--alone", action="store_true", help="without PyTorch")
    given = parser.parse_args()
    if not (cases := Case.all_in(given.folder)):
        parser.error(f"{given.folder} holds no case; run `make accelerator-bundle` where freshrank is installed")
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # PyTorch needs the card too.
    import jax

    results: dict[str, dict[str, Figures]] = {}
    print(device := jax.devices()[0].device_kind, flush=True)
    for case in cases:
        results[case.name] = _measure(case, Workload.read(given.folder, case.batch_size), given)
        for name, figures in results[case.name].items():
            print(f"{case.name}, {name}:", *(f"{key} {value:.4g}" for key, value in figures.items()), flush=True)
        content = json.dumps({"device": device, "cases": results}, indent=1)
        ((given.out or given.folder) / "accelerator.json").write_text(content)
    if wrong := [f"{case} {name}" for case, found in results.items() for name in found if not found[name]["agrees"]]:
        raise SystemExit(f"These do not agree with the CPU step: {', '.join(wrong)}.")


def _measure(case: Case, workload: Workload, given: argparse.Namespace) -> dict[str, Figures]:
    contenders, found = dict[str, Contender](), dict[str, Figures]()
    for name, make in _makers(case, workload, given.alone).items():
        try:
            contender = make()
            found[name], contenders[name] = _checked(contender, case, workload), contender
        except Exception as error:  # Time on such a machine is short, so the others' figures must not be lost.
            print(f"{case.name}, {name} failed: {error!r:.2000}", flush=True)
            found[name] = {"agrees": False}
    # The first timing is not kept. It tells how many steps fill a round.
    lengths = {
        name: round(given.seconds * _steps_a_second(own, workload.steps)) + 1 for name, own in contenders.items()
    }
    speeds = [{name: _steps_a_second(own, lengths[name]) for name, own in contenders.items()} for _ in range(ROUNDS)]
    for name in contenders:
        found[name]["speed"] = case.batch_size * statistics.median(each[name] for each in speeds)
    if OURS in contenders:
        ours = found[OURS]
        ours["share_that_16_cores_would_feed"] = FEEDING_CORES * case.fed_by_one_core / ours["speed"]
        if peers := [found[name]["speed"] for name in contenders if name != OURS]:
            ours["ratio_to_pytorch"] = ours["speed"] / max(peers)
    return found


def _makers(case: Case, workload: Workload, alone: bool) -> dict[str, Callable[[], Contender]]:
    from benchmarks.accelerator.xla_step import XlaStep

    makers: dict[str, Callable[[], Contender]] = {OURS: partial(XlaStep, case, workload)}
    if not alone:
        from benchmarks.accelerator.torch_step import MODES, TorchStep

        makers |= {f"PyTorch, {mode}": partial(TorchStep, case, workload, mode) for mode in MODES}
    return makers


def _checked(contender: Contender, case: Case, workload: Workload) -> Figures:
    expected = workload.expected
    before = contender.table(expected["rows"])
    losses = [contender.step(0)]
    apart, change = (np.linalg.norm(rows - expected["values"]) for rows in (contender.table(expected["rows"]), before))
    losses += [contender.step(number) for number in range(1, len(expected["losses"]))]
    loss = np.abs(losses / expected["losses"] - 1).max()
    errors = {"loss_error": float(loss), "table_error": float(apart / change)}
    return errors | {"agrees": bool(np.less_equal(list(errors.values()), TOLERANCES[case.precision]).all())}


def _steps_a_second(contender: Contender, steps: int) -> float:
    started = time.perf_counter()
    return contender.learn(steps) / (time.perf_counter() - started)


if __name__ == "__main__":
    main()
