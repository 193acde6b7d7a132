"""Statistics of the numeric features, on the signed-log scale on which the model sees them."""

from collections.abc import Iterable

from freshrank.storage.documents import Value


class Moments(Value):
    """Sums over finite values, one for each numeric feature. They merge by addition."""

    count: list[float]
    total: list[float]
    squares: list[float]

    @classmethod
    def merge(cls, parts: Iterable["Moments"]) -> "Moments":
        each_sum = zip(*((part.count, part.total, part.squares) for part in parts), strict=True)
        count, total, squares = ([sum(feature) for feature in zip(*sums, strict=True)] for sums in each_sum)
        return cls(count=count, total=total, squares=squares)
