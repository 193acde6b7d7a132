"""Runs an exported program through JAX's XLA back end. Each launch's records are copied from the host."""

from typing import Any

import jax
import numpy as np
from jax.extend.backend import get_backend
from jaxlib.xla_client import CompileOptions, DeviceList
from numpy.typing import NDArray

from benchmarks.accelerator.bundle import Arrays, Case, Workload, all_keys


class XlaStep:
    def __init__(self, case: Case, workload: Workload) -> None:
        jax.config.update("jax_enable_x64", True)  # for the keys
        device, state = jax.devices()[0], workload.whole_state(case.table_rows)
        self._program = get_backend().compile_and_load(case.program, DeviceList((device,)), CompileOptions())
        # A copy is made, because the program may not write into a buffer that NumPy owns.
        self._state = {name: jax.device_put(state[name], device).copy() for name in case.state}
        fields = workload.batches["singles"].shape[-1]
        keys = all_keys(state["keys"], case.table_rows - fields)
        self._keys = jax.device_put(np.pad(keys, (0, fields), constant_values=np.iinfo(np.int64).max), device)
        self._case, self._launches = case, workload.launches
        self._steps_a_launch = workload.steps // len(workload.launches["steps"])

    def step(self, number: int) -> float:
        launch, within = divmod(number, self._steps_a_launch)
        arrays = {name: stacked[launch] for name, stacked in self._launches.items()}
        only = {"starts": np.roll(arrays["starts"], -within, 0), "steps": np.uint32(1)}
        return float(np.asarray(self._launch(arrays | only))[1])

    def learn(self, steps: int) -> int:
        table, launches = self._state["table"], -(-steps // self._steps_a_launch)
        for launch in range(launches):
            totals = self._launch({name: stacked[launch % len(stacked)] for name, stacked in self._launches.items()})
        totals.block_until_ready()
        if not table.is_deleted():
            raise RuntimeError("The table's buffer was not donated, so each step copied the table.")
        return launches * self._steps_a_launch

    def _launch(self, arrays: Arrays) -> Any:
        copied = jax.device_put([arrays[name] for name in self._case.launch], jax.devices()[0])
        totals, *new = self._program.execute([*copied, self._keys, *self._state.values()])
        self._state.update(zip(self._case.updated, new, strict=True))
        return totals

    def table(self, rows: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(self._state["table"][rows])
