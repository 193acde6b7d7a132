"""Runs an exported step through JAX's XLA back end."""

from typing import Any

import jax
import numpy as np
from jax.extend.backend import get_backend
from jaxlib.xla_client import CompileOptions, DeviceList
from numpy.typing import NDArray

from benchmarks.accelerator.bundle import Case, Workload


class XlaStep:
    def __init__(self, case: Case, workload: Workload) -> None:
        device, state = jax.devices()[0], workload.whole_state(case.table_rows)
        self._program = get_backend().compile_and_load(case.program, DeviceList((device,)), CompileOptions())
        # A copy is made, because the program may not write into a buffer that NumPy owns.
        self._state = {name: jax.device_put(state[name], device).copy() for name in case.state}
        self._batches = [
            [jax.device_put(workload.batches[name][step], device) for name in case.batch]
            for step in range(workload.steps)
        ]
        self._updated = case.updated

    def learn(self, steps: range) -> float:
        table = self._state["table"]
        for step in steps:
            totals, *new = self._program.execute([*self._batches[step % len(self._batches)], *self._state.values()])
            self._state.update(zip(self._updated, new, strict=True))
        if not table.is_deleted():
            raise RuntimeError("The table's buffer was not donated, so each step copied the table.")
        return float(np.asarray(totals)[1])

    def table(self, rows: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(self._state["table"][rows])
