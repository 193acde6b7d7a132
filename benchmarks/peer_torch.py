"""The same network in PyTorch, with one sparse table. Runs in an environment of its own, so it imports none of ours.

Takes a .npz of arrays. Each line on standard input asks for one pass, and is answered with a line of JSON.
"""

import json
import sys
import time

import numpy as np
import torch
from torch import nn


class WideAndDeep(nn.Module):  # type: ignore[misc]
    def __init__(self, rows: int, fields: int, numbers: int, width: int, hidden: list[int]) -> None:
        super().__init__()
        self.table = nn.Embedding(rows, width + 1, sparse=True)
        nn.init.uniform_(self.table.weight, -0.01, 0.01)
        nn.init.zeros_(self.table.weight[:, -1])
        sizes = [fields * width + numbers, *hidden]
        layers = [layer for at, size in enumerate(hidden) for layer in (nn.Linear(sizes[at], size), nn.ReLU(True))]
        self.deep, self.slopes = nn.Sequential(*layers, nn.Linear(hidden[-1], 1)), nn.Linear(numbers, 1)

    def forward(self, ids: torch.Tensor, numbers: torch.Tensor) -> torch.Tensor:
        found = self.table(ids)
        vectors, wide = found.split([found.shape[2] - 1, 1], 2)
        return (wide.sum(1) + self.slopes(numbers) + self.deep(torch.cat([vectors.flatten(1), numbers], 1)))[:, 0]


def main() -> None:
    torch.manual_seed(0)
    given = {name: torch.from_numpy(values) for name, values in np.load(sys.argv[1]).items()}
    rows, batch_size, width, *hidden = given["shape"].tolist()
    model = WideAndDeep(rows, given["ids"].shape[1], given["numbers"].shape[1], width, hidden)
    optimisers = [
        torch.optim.Adagrad(model.table.parameters(), lr=0.05, initial_accumulator_value=1.0),
        torch.optim.Adam([*model.deep.parameters(), *model.slopes.parameters()], fused=True),
    ]
    # Each starts as freshrank's does.
    optimisers[0].state[model.table.weight]["sum"][:, :-1] = 0.01
    nn.init.zeros_(model.slopes.weight)
    nn.init.constant_(model.slopes.bias, given["labels"].mean().logit().item())
    for _ in sys.stdin:
        started = time.perf_counter()
        for ids, numbers, labels in zip(
            *(given[n].split(batch_size) for n in ("ids", "numbers", "labels")), strict=True
        ):
            nn.functional.binary_cross_entropy_with_logits(model(ids, numbers), labels, reduction="sum").backward()
            for optimiser in optimisers:
                optimiser.step()
                optimiser.zero_grad()
        seconds = time.perf_counter() - started
        with torch.no_grad():
            scores = model(given["holdout_ids"], given["holdout_numbers"])
        print(json.dumps({"seconds": seconds, "scores": scores.tolist()}), flush=True)


if __name__ == "__main__":
    main()
