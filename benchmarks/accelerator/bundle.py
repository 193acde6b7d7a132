"""What travels to the accelerator's machine: programs, their batches, and what the CPU step made of those."""

import gzip
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]
MOST_BYTES = 60 << 20


@dataclass(frozen=True)
class Case:
    """One program. Cases of one batch size share their arrays."""

    batch_size: int
    precision: str
    program: str  # StableHLO, from a launch's arrays, the keys and the state, to totals and the new state
    launch: list[str]  # the names of the arrays, in the order of the arguments
    state: list[str]
    updated: list[str]  # the names of the state that is returned, in order
    table_rows: int
    fed_by_one_core: float  # samples a second that were inflated and parsed where this was prepared

    @property
    def name(self) -> str:
        return f"{self.batch_size} {self.precision}"

    def write(self, folder: Path) -> None:
        content = gzip.compress(json.dumps(asdict(self)).encode())
        (folder / f"case-{self.batch_size}-{self.precision}.json.gz").write_bytes(content)

    @classmethod
    def all_in(cls, folder: Path) -> list[Self]:
        cases = [cls(**json.loads(gzip.decompress(path.read_bytes()))) for path in folder.glob("case-*.json.gz")]
        return sorted(cases, key=lambda case: (-case.batch_size, case.precision))


@dataclass(frozen=True)
class Workload:
    launches: Arrays  # the records' own arrays, each stacked over the launches
    batches: Arrays  # the same rows, laid out and looked up for PyTorch, each stacked over the steps
    state: Arrays  # at the start, without the table and its accumulators, and with only the keys that occur
    expected: Arrays  # `losses` of the steps, and after the first the `values` of some `rows` of the table

    def write(self, folder: Path, batch_size: int) -> None:
        for part, arrays in vars(self).items():
            np.savez_compressed(folder / f"{part}-{batch_size}.npz", **arrays)

    @classmethod
    def read(cls, folder: Path, batch_size: int) -> Self:
        return cls(*(dict(np.load(folder / f"{part}-{batch_size}.npz")) for part in cls.__dataclass_fields__))

    @property
    def steps(self) -> int:
        return len(self.batches["labels"])

    def whole_state(self, table_rows: int) -> Arrays:
        return self.state | starting_table(table_rows, self.state["initial_accumulators"])


def all_keys(occurring: NDArray[np.int64], count: int) -> NDArray[np.int64]:
    """Fill the keys up to those of a whole table, with the same random ones on both machines."""
    others = np.random.default_rng(0).integers(-(2**63), 2**63 - 1, count - len(occurring))
    return np.sort(np.append(occurring, others))


def starting_table(rows: int, accumulators: NDArray[np.float32]) -> Arrays:
    """The table is too large to travel, so both machines draw it."""
    values = (np.random.default_rng(0).random((rows, len(accumulators)), np.float32) - 0.5) / 50
    values[:, -1] = 0
    return {"table": values, "accumulators": np.tile(accumulators, (rows, 1))}
