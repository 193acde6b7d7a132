"""The same model and updates in PyTorch, compiled as one graph.

Its batches are already on the device: looked up, sampled, laid out, and without repeated rows.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from benchmarks.accelerator.bundle import Case, Workload

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The second replays a CUDA graph, which spares the host from starting each kernel.
MODES = ("default", "reduce-overhead") if DEVICE == "cuda" else ("default",)


class TorchStep:
    def __init__(self, case: Case, workload: Workload, mode: str) -> None:
        torch.set_float32_matmul_precision("high" if DEVICE == "cuda" else "highest")  # TF32, as XLA uses on a GPU.
        state = workload.whole_state(case.table_rows)
        for name in ("table", "accumulators"):  # The padding gets a row, since PyTorch would not ignore it.
            state[name] = np.concatenate([state[name], state[name][-1:]])
        self._state = {name: torch.tensor(values, device=DEVICE) for name, values in state.items()}
        for tensor in self._state.values():
            torch._dynamo.mark_static_address(tensor)
        given = workload.batches
        ids = np.minimum(given["rows"], case.table_rows), given["singles"]
        columns = [*ids, given["numbers"], given["labels"], given["weights"]]
        self._batches = [[torch.tensor(own[step], device=DEVICE) for own in columns] for step in range(workload.steps)]
        self._weights = [self._state[f"weight{at}"] for at in range(sum(n.startswith("weight") for n in state))]
        self._rate, self._table_rate, self._wide_gain = (float(state[n]) for n in ("rate", "table_rate", "wide_gain"))
        self._dtype = getattr(torch, case.precision)
        self._step = torch.compile(self._take, fullgraph=True, dynamic=False, mode=mode)

    def step(self, number: int) -> float:
        return float(self._queue(number))

    def learn(self, steps: int) -> int:
        for number in range(steps - 1):
            self._queue(number)
        self.step(steps - 1)
        return steps

    def _queue(self, number: int) -> torch.Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        return self._step(*self._batches[number % len(self._batches)])

    def table(self, rows: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(self._state["table"][torch.tensor(rows, device=DEVICE).long()].cpu())

    def _loss(self, values: torch.Tensor, dense: list[torch.Tensor], *batch: torch.Tensor) -> torch.Tensor:
        (singles, raw, labels, weights), (bias, slopes, *layers, heights) = batch, dense
        standard = (raw.sign() * raw.abs().log1p() - self._state["mean"]) / self._state["deviation"]
        numbers = torch.cat([standard.nan_to_num(0).clamp(-6, 6), raw.isnan().float()], 1)
        found = values[singles]
        deep = torch.cat([found[:, :, :-1].flatten(1), numbers], 1).to(self._dtype)
        for at in range(0, len(layers), 2):
            deep = torch.addmm(layers[at + 1].to(self._dtype), deep.relu() if at else deep, layers[at].to(self._dtype))
        logits = self._wide_gain * found[:, :, -1:].sum(1) + numbers @ slopes + bias + deep.float()
        place = (numbers[:, : raw.shape[1]].clamp(-2.5, 2.5) + 2.5) * 3
        nearness = (1 - (place[:, :, None] - torch.arange(16, device=DEVICE)).abs()).relu()
        logits = logits + 10 * nearness.flatten(1) @ heights
        return torch.nn.functional.binary_cross_entropy_with_logits(logits, labels, weights[:, None], reduction="sum")

    def _take(self, rows: torch.Tensor, *batch: torch.Tensor) -> torch.Tensor:
        table, accumulators, powers = (self._state[name] for name in ("table", "accumulators", "adam0"))
        values = table[rows]
        (sparse, dense), loss = torch.func.grad_and_value(self._loss, (0, 1))(values, self._weights, *batch)
        squares = accumulators[rows] + sparse * sparse
        accumulators.index_put_((rows,), squares)
        table.index_put_((rows,), values - self._table_rate * sparse * squares.rsqrt())
        rate = self._rate * (1 - powers[1]).sqrt() / (1 - powers[0])
        for at, (weight, gradient) in enumerate(zip(self._weights, dense, strict=True)):
            first, second = self._state[f"adam{2 * at + 1}"], self._state[f"adam{2 * at + 2}"]
            first.lerp_(gradient, 0.1)
            second.lerp_(gradient * gradient, 0.001)
            weight.sub_(rate * first / (second.sqrt() + 1e-7))
        powers.copy_(torch.stack([powers[0] * 0.9, powers[1] * 0.999]))
        return loss
