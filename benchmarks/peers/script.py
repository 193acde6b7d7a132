"""The whole job as a script: Polars, PyTorch and FBGEMM, from a folder of Parquet files to an AUC.

It hashes the ids, learns the first nine tenths of the files, and prints the AUC on the others.
"""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import polars as pl
import torch
from torch import nn

from benchmarks.peers.fused_tables import VECTOR, FusedTables

BATCH_SIZE, BUCKETS, IDS, NUMBERS = 4096, 1 << 18, 26, 13


def read(files: Sequence[Path]) -> Iterator[tuple[torch.Tensor, ...]]:
    numeric = pl.col(r"^n\d+$")
    for log in map(pl.read_parquet, files):
        ids = log.select((pl.col(r"^c\d+$").hash() % BUCKETS).reinterpret(signed=True)).to_numpy(order="fortran").T
        numbers = log.select(((numeric.log1p() - 1.8) / 1.2).fill_null(0), numeric.is_null().name.suffix("?"))
        columns = numbers.cast(pl.Float32).to_numpy(order="c"), log["clicked"].cast(pl.Float32).to_numpy(writable=True)
        batches = [torch.from_numpy(column).split(BATCH_SIZE) for column in columns]
        yield from zip(torch.from_numpy(ids).split(BATCH_SIZE, 1), *batches, strict=True)


def main(files: Sequence[Path], precision: str) -> float:
    tables, held_out = FusedTables([BUCKETS] * IDS, range(IDS)), max(len(files) // 10, 1)
    widths = [IDS * VECTOR + 2 * NUMBERS, 256, 128, 64]
    hidden = (layer for at in range(3) for layer in (nn.Linear(*widths[at : at + 2]), nn.ReLU(inplace=True)))
    network = nn.Sequential(*hidden, nn.Linear(widths[-1], 1))
    optimizer = torch.optim.Adam(network.parameters(), fused=True)

    def predict(ids: torch.Tensor, numbers: torch.Tensor) -> torch.Tensor:
        vectors, wide = tables(ids)
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16"):
            return (wide.sum(1) + network(torch.cat([vectors.flatten(1), numbers], 1))).squeeze(1)

    for ids, numbers, labels in read(files[:-held_out]):
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(predict(ids, numbers), labels, reduction="sum").backward()
        optimizer.step()
    with torch.no_grad():
        scored = torch.cat([torch.stack([predict(*inputs), labels], 1) for *inputs, labels in read(files[-held_out:])])
    is_positive = scored[scored[:, 0].argsort(), 1] > 0
    return float((~is_positive).cumsum(0)[is_positive].double().mean() / (~is_positive).sum())


if __name__ == "__main__":
    print(main(sorted(Path(sys.argv[1]).glob("*.parquet")), sys.argv[2]))
