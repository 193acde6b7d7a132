"""The statistics of one day that the data checks compare."""

from freshrank.storage.documents import Value


class Spread(Value):
    """The count, mean and standard deviation of a numeric feature's finite values, on the signed-log scale."""

    count: float
    mean: float
    deviation: float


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
