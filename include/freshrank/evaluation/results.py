"""Holds the gate's input: the metrics of the candidate and of its baselines, measured on the same rows."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Final, Literal

from freshrank.evaluation.calibration import Drift
from freshrank.evaluation.explanation import Explanation
from freshrank.evaluation.metrics import Bin, Scores
from freshrank.spec import Spec
from freshrank.storage.documents import Document, Json, Value, renamed

if TYPE_CHECKING:
    from freshrank.evaluation.scoreboard import Scoreboard

# The baseline is the live model. The best baseline is an older one that no model since has clearly beaten.
CANDIDATE: Final = "candidate"
BASELINE: Final = "baseline"
BEST_BASELINE: Final = "best_baseline"
Role = Literal["baseline", "best_baseline"]
# Documents of format 1 have these names for the roles.
OLD_ROLES = {"rival": BASELINE, "anchor": BEST_BASELINE}

Obstacle = Literal["deleted", "other_inputs", "seen_rows"]
OBSTACLES: dict[Obstacle, str] = {
    "deleted": "has been deleted",
    "other_inputs": "has other features, labels or network code",
    "seen_rows": "has learnt some of these rows",
}

# The keys are the label, and then the role of the model that scored the rows.
Results = dict[str, dict[str, Scores]]


class BaselineInfo(Value):
    version: int
    not_compared: Obstacle | None = None
    detail: str = ""  # more on the obstacle
    recorded_auc: float = math.nan  # of its main label on its own holdout, whatever that label meant
    own_auc: float = math.nan  # of today's main label on its own holdout, if that meant then what it means now
    other_labels: dict[str, Scores] = {}  # likewise
    vouches: bool = True  # for the labels; False if those figures come from a day that is being unlearnt


class Segment(Value):
    column: str
    value: str | None  # None for all the rarer values together
    results: Results


class Evaluation(Document):
    KIND = "evaluation"

    format: int = 2
    baselines: dict[Role, BaselineInfo]
    results: Results
    segments: list[Segment] = []
    bins: dict[str, list[Bin]] = {}  # for each model, on the main label
    explanation: Explanation | None = None  # of the candidate, on the main label
    other_explanations: dict[str, Explanation] = {}  # on each other label whose AUC has jumped
    drifts: dict[str, Drift] = {}  # for each label
    offsets: dict[str, float] = {}  # that training added to a label's log odds, to calibrate it

    @classmethod
    def upgrade(cls, content: Json) -> Json:
        def results(old: Json) -> Json:
            return {label: renamed(models, OLD_ROLES) for label, models in old.items()}

        codes = {text: code for code, text in OBSTACLES.items()}
        roles = renamed(content["opponents"], OLD_ROLES)
        return {
            "baselines": {role: old | {"not_compared": codes.get(old["not_compared"])} for role, old in roles.items()},
            "results": results(content["results"]),
            "segments": [segment | {"results": results(segment["results"])} for segment in content["segments"]],
            "bins": renamed(content["bins"], OLD_ROLES),
        }

    @property
    def main(self) -> dict[str, Scores]:
        return next(iter(self.results.values()))


# The name of the probe's file beside a model, in MLflow and in the serving folder.
PROBE = "probe.json"


class RankProbe(Value):
    """A request to `rank`, with the scores that evaluation gave the records of the rows that it stands for."""

    inputs: dict[str, list[Any]]
    scores: dict[str, list[float]]


class Probe(Document):
    """Raw rows of the holdout, as a request carries them, with the scores that evaluation gave their records."""

    KIND = "probe"

    inputs: dict[str, list[Any]]
    scores: dict[str, list[float]]
    rank: list[RankProbe] = []
    has_snapshot: bool = False
    signatures: dict[str, list[str]] = {}  # what each one takes


def same_labels(before: Spec, after: Spec) -> list[str]:
    """Name the labels that both specs have, define alike and weigh alike, so that their metrics mean the same."""

    def meaning(spec: Spec, label: str) -> list[list[str]]:
        return [spec.logs.definition(source or "") for source in (spec.labels.get(label), spec.weight)]

    return [label for label in after.labels if meaning(before, label) == meaning(after, label)]


def results_by_part(board: "Scoreboard", labels: Sequence[str], segment: int | None) -> dict[int, Results]:
    found: dict[int, Results] = {}
    for at, label in enumerate(labels):
        for model, parts in board.measure(at, segment).items():
            for part, scores in parts.items():
                found.setdefault(part, {}).setdefault(label, {})[model] = scores
    return found


def measure(
    board: "Scoreboard",
    labels: Sequence[str],
    segments: Mapping[str, Sequence[str]],
    baselines: dict[Role, BaselineInfo],
) -> Evaluation:
    """Measure every label, overall and by segment. `segments` lists each column's values in the board's order."""
    return Evaluation(
        baselines=baselines,
        results=results_by_part(board, labels, None)[0],
        segments=[
            Segment(column=column, value=values[part] if part >= 0 else None, results=found)
            for at, (column, values) in enumerate(segments.items())
            for part, found in sorted(
                results_by_part(board, labels, at).items(), key=lambda entry: (entry[0] < 0, entry[0])
            )
        ],
        bins={model: bins for model, bins in board.bins.items() if model != BEST_BASELINE},
    )
