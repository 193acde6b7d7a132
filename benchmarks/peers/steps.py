"""freshrank's networks in PyTorch, trained on arrays that are in memory.

Takes a folder of arrays, and a description of the model as JSON. Each line on standard input asks for one pass, and is
answered with a line of JSON.
"""

import json
import sys
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.peers.fused_tables import VECTOR, FusedTables


class SparseTable(nn.Module):  # type: ignore[misc]
    """PyTorch's own embedding, as one table with sparse gradients."""

    def __init__(self, sizes: list[int], table_of_field: list[int]) -> None:
        super().__init__()
        self.starts = torch.tensor(np.cumsum([0, *sizes])[table_of_field])
        self.rows = nn.Embedding(sum(sizes), VECTOR + 1, sparse=True)
        nn.init.uniform_(self.rows.weight, -0.01, 0.01)

    def forward(self, ids: Tensor) -> list[Tensor]:
        return list(self.rows(ids.T + self.starts).split([VECTOR, 1], 2))


def stack(widths: list[int]) -> nn.Sequential:
    return nn.Sequential(*(layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU(inplace=True))))


class DeepAndCrossV2(nn.Module):  # type: ignore[misc]
    def __init__(self, widths: list[int], layers: int) -> None:
        super().__init__()
        self.crosses = nn.ModuleList(nn.Linear(widths[0], widths[0]) for _ in range(layers))
        self.deep, self.head = stack(widths), nn.Linear(widths[0] + widths[-1], 1)

    def forward(self, first: Tensor) -> Tensor:
        crossed = first
        for cross in self.crosses:
            crossed = torch.addcmul(crossed, first, cross(crossed))
        return self.head(torch.cat([crossed, self.deep(first)], 1))


class LayeredExtraction(nn.Module):  # type: ignore[misc]
    """PLE for one label. Each level has the label's experts and the shared ones, and the last has no shared gate."""

    def __init__(self, widths: list[int], experts: int) -> None:
        super().__init__()
        self.count, levels = 2 * experts, list(pairwise(widths[:-1]))
        self.experts = nn.ModuleList(nn.ModuleList(stack([a, experts * b]) for _ in range(2)) for a, b in levels)
        self.gates = nn.ModuleList(
            nn.ModuleList(nn.Linear(width, self.count, bias=False) for _ in range(1 if at == len(levels) else 2))
            for at, (width, _) in enumerate(levels, 1)
        )
        self.tower = nn.Sequential(stack(widths[-2:]), nn.Linear(widths[-1], 1))

    def forward(self, first: Tensor) -> Tensor:
        values = [first, first]
        for experts, gates in zip(self.experts, self.gates, strict=True):
            outputs = torch.cat([group(x) for group, x in zip(experts, values, strict=True)], 1)
            outputs = outputs.unflatten(1, (self.count, -1))
            values = [(gate(x).softmax(1)[:, :, None] * outputs).sum(1) for gate, x in zip(gates, values, strict=False)]
        return self.tower(values[0])


class Ranker(nn.Module):  # type: ignore[misc]
    """The items of a sequence are the last fields. They share the last table with the field before them."""

    def __init__(self, model: dict[str, Any], numbers: int) -> None:
        super().__init__()
        sizes, self.length = model["sizes"], model["sequence"]
        self.dtype = getattr(torch, model["precision"])
        tables = FusedTables if model["tables"] == "FBGEMM" else SparseTable
        self.tables = tables(sizes, [*range(len(sizes)), *[len(sizes) - 1] * self.length])
        widths = [(len(sizes) + bool(self.length)) * VECTOR + numbers, *model["hidden"]]
        self.network = {
            "wide_deep": nn.Sequential(stack(widths), nn.Linear(widths[-1], 1)),
            "dcn_v2": DeepAndCrossV2(widths, model["cross_layers"]),
            "ple": LayeredExtraction(widths, model["experts"]),
        }[model["kind"]]
        self.slopes = nn.Linear(numbers, 1)
        nn.init.zeros_(self.slopes.weight)
        self.likeness, self.recency = nn.Parameter(torch.eye(VECTOR)), nn.Parameter(torch.zeros(self.length))

    def forward(self, ids: Tensor, numbers: Tensor) -> Tensor:
        (vectors, wide), inputs = self.tables(ids), [numbers]
        if self.length:
            (vectors, items), wide = vectors.split([len(ids) - self.length, self.length], 1), wide[:, : -self.length]
            scores = torch.bmm(items, (vectors[:, -1] @ self.likeness)[:, :, None])[:, :, 0]
            inputs.append(torch.bmm(2 * self.length**-0.5 * (scores + self.recency).sigmoid()[:, None], items)[:, 0])
        with torch.autocast("cpu", torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            deep = self.network(torch.cat([vectors.flatten(1), *inputs], 1).to(self.dtype))
        return (wide.sum(1) + self.slopes(numbers) + deep)[:, 0]


def main(folder: Path, model: dict[str, Any]) -> None:
    def batches(name: str) -> list[tuple[Tensor, ...]]:
        columns = (torch.from_numpy(column).split(model["batch_size"]) for column in np.load(folder / name).values())
        return [(ids.T.contiguous(), numbers, labels) for ids, numbers, labels in zip(*columns, strict=True)]

    torch.manual_seed(0)
    train, holdout = batches("train.npz"), batches("holdout.npz")
    ranker = Ranker(model, train[0][1].shape[1])
    nn.init.constant_(ranker.slopes.bias, torch.cat([labels for *_, labels in train]).mean().logit().item())
    dense = [weight for name, weight in ranker.named_parameters() if not name.startswith("tables")]
    optimizers: list[torch.optim.Optimizer] = [torch.optim.Adam(dense, fused=True)]
    if isinstance(ranker.tables, SparseTable):
        optimizers.append(adagrad := torch.optim.Adagrad(ranker.tables.parameters(), 0.05, initial_accumulator_value=1))
        adagrad.state[ranker.tables.rows.weight]["sum"][:, :VECTOR] = 0.01  # As in freshrank.
    print("ready", flush=True)
    for _ in sys.stdin:
        ends = []
        for ids, numbers, labels in train:
            nn.functional.binary_cross_entropy_with_logits(ranker(ids, numbers), labels, reduction="sum").backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            ends.append(time.perf_counter())
        with torch.no_grad():
            scores = torch.cat([ranker(ids, numbers) for ids, numbers, _ in holdout])
        speed = model["batch_size"] * (len(ends) - 1) / (ends[-1] - ends[0])
        print(json.dumps({"speed": speed, "scores": scores.tolist()}), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), json.loads(sys.argv[2]))
