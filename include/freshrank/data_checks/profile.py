"""The statistics of one day that the data checks compare."""

import math
from typing import Self

from freshrank.records.moments import Moments
from freshrank.storage.documents import Value


class Spread(Value):
    """The count, mean and standard deviation of a numeric feature's finite values, on the signed-log scale."""

    count: float
    mean: float
    deviation: float

    @classmethod
    def of(cls, moments: Moments, at: int) -> Self:
        count = moments.count[at]
        mean = moments.total[at] / count
        return cls(count=count, mean=mean, deviation=math.sqrt(max(moments.squares[at] / count - mean**2, 0)))


class Profile(Value):
    rows: int
    rejected: dict[str, int]
    rates: dict[str, float] = {}  # of each label, where it is known
    unknown: dict[str, float] = {}  # the share of the rows in which each label is null
    rejected_labels: dict[str, dict[str, tuple[int, int]]] = {}  # as in the manifest
    suspected_copies: float = 0  # likewise
    missing: dict[str, float] = {}
    unseen: dict[str, float] = {}  # the share of a feature's values that earlier periods did not have
    numbers: dict[str, Spread] = {}

    @property
    def rejected_share(self) -> float:
        return sum(self.rejected.values()) / max(self.rows + sum(self.rejected.values()), 1)
