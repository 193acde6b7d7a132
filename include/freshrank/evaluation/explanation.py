"""What each feature is worth to a model, and where the model is worst, both on a sample of its holdout."""

from freshrank.storage.documents import Value


class Worth(Value):
    name: str
    auc_drop: float  # when the feature's values are shuffled among the rows
    low: float  # of the drop's 95% interval
    high: float


class WeakSlice(Value):
    feature: str
    value: str
    rows: int
    auc: float
    margin: float
    calibration: float


class Explanation(Value):
    rows: int
    auc: float
    features: list[Worth]  # the largest drop first
    worst_slices: list[WeakSlice]
