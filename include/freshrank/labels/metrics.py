"""The metrics. One that cannot be computed is NaN.

To add one, add it to `METRICS`, and change nothing else. It is then measured for every label, segment and model,
stored, logged to MLflow and shown in the report. Evaluations that were stored before have NaN for it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import ConfigDict

from freshrank.storage.documents import Value

# The columns of the table `requests` that are metrics.
WITHIN_REQUESTS = ("request_auc", "ndcg", "mrr")


class Scores(Value):
    """What was measured of one model on one label. `scores[name]` gives any metric, and the fields are the gate's.

    The errors are standard errors, and allow for the rows of one unit being alike.
    """

    model_config = ConfigDict(extra="allow")

    rows: int  # whose label is known
    positives: int
    units: int  # how many groups, or rows, the errors take to be independent
    rate: float
    auc: float
    auc_error: float
    gap_error: float  # the error of the difference between this AUC and the candidate's
    gap_errors: dict[str, float] = {}  # likewise, for each metric within requests
    request_auc_error: float = math.nan
    log_loss: float
    mean_score: float
    mean_error: float  # the error of the difference between `mean_score` and `rate`

    @classmethod
    def of(cls, **measured: Any) -> "Scores":
        """Fill in NaN for what was not measured. With nothing given, these are the scores of no rows."""
        required = (name for name, field in cls.model_fields.items() if field.is_required())
        return cls.model_validate(
            dict.fromkeys(required, math.nan) | {"rows": 0, "positives": 0, "units": 0} | measured
        )

    def __getitem__(self, name: str) -> float:
        formula = METRICS[name].formula if name in METRICS else None
        return formula(self) if formula else float(getattr(self, name, math.nan))

    def error_of_gap(self, metric: str) -> float:
        return self.gap_error if metric == "auc" else self.gap_errors.get(metric, math.nan)

    @property
    def rarer(self) -> int:
        """The rows of the rarer class."""
        return min(self.positives, self.rows - self.positives)

    @property
    def expected_rarer(self) -> float:
        """The rows of that class that the scores predict."""
        return self.rows * (self.mean_score if self.positives == self.rarer else 1 - self.mean_score)


class Bin(Value):
    """Sums of weight over rows of about the same score."""

    positive: float
    negative: float
    predicted: float


@dataclass(frozen=True)
class Metric:
    """A metric is either a weighted `mean` or a `formula` of others. So it merges over any split of the users.

    A mean is taken over one of these tables, each of which has the weight `w`:

    - `scored` has the rows whose label is known, with the label `y`, the served score `s` and the chance `c`, which is
      the score at the logged position.
    - `aucs` has the `auc` of all rows, and `user_aucs` that of each user.
    - `requests` has each request's metrics.

    Attributes:
        heading: Its column in the report. Without one, it is only logged to MLflow.
        mean: An SQL expression of one row of the table `over`.
        formula: A function of the metrics that have been measured.
        needs_finite_scores: Whether it is NaN when any score is not a number.
    """

    heading: str | None = None
    digits: int = 4
    mean: str | None = None
    over: Literal["scored", "aucs", "user_aucs", "requests"] = "scored"
    formula: Callable[[Scores], float] | None = None
    needs_finite_scores: bool = True


def _normalised_entropy(scores: Scores) -> float:
    """Divide the log loss by that of always predicting the label's rate."""
    rate = scores.rate
    return scores.log_loss / -(rate * math.log(rate) + (1 - rate) * math.log1p(-rate)) if 0 < rate < 1 else math.nan


# The metrics of a label that is true or false. Another kind of label lists its metrics in its class.
METRICS = {
    "auc": Metric("AUC", mean="auc", over="aucs"),
    "user_auc": Metric("per-user AUC", mean="auc", over="user_aucs"),
    "request_auc": Metric("AUC within a request", mean="request_auc", over="requests"),
    "ndcg": Metric("NDCG", mean="ndcg", over="requests"),
    "mrr": Metric("MRR", mean="mrr", over="requests"),
    "log_loss": Metric("log loss", mean="-ln(greatest(if(y = 1, c::double, 1 - c::double), 1e-12))"),
    "normalised_entropy": Metric("norm. entropy", formula=_normalised_entropy),
    "calibration": Metric(
        "score / rate", digits=3, formula=lambda scores: scores.mean_score / scores.rate if scores.rate else math.nan
    ),
    "mean_score": Metric(mean="c", needs_finite_scores=False),
    "rate": Metric(mean="y", needs_finite_scores=False),
}
