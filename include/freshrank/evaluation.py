"""What the gate is given: the candidate and its opponents, measured on the same rows."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from freshrank.metrics import Bin, Scores
from freshrank.storage import Document, Value

if TYPE_CHECKING:
    from freshrank.scoreboard import Scoreboard

CANDIDATE, RIVAL, ANCHOR = "candidate", "rival", "anchor"
Role = Literal["rival", "anchor"]

# For each label, and each model that scored the rows.
Results = dict[str, dict[str, Scores]]


class Opponent(Value):
    version: int
    not_compared: str | None = None  # why
    own_auc: float = math.nan  # on its own holdout, if the labels meant then what they mean now


class Segment(Value):
    column: str
    value: str | None  # None for all the rarer values together
    results: Results


class Evaluation(Document):
    opponents: dict[Role, Opponent]
    results: Results
    segments: list[Segment] = []
    bins: dict[str, list[Bin]] = {}  # for each model, on the main label

    @property
    def main(self) -> dict[str, Scores]:
        return next(iter(self.results.values()))


class Probe(Document):
    """Raw rows of the holdout, as a request carries them, with the scores that evaluation gave their records."""

    inputs: dict[str, list[Any]]
    scores: dict[str, list[float]]


def measure(
    board: "Scoreboard", labels: Sequence[str], segments: Mapping[str, Sequence[str]], opponents: dict[Role, Opponent]
) -> Evaluation:
    """`segments` gives each column's values, in the order that the board has their keys."""

    def by_part(segment: int | None) -> dict[int, Results]:
        found: dict[int, Results] = {}
        for at, label in enumerate(labels):
            for model, parts in board.measure(at, segment).items():
                for part, scores in parts.items():
                    found.setdefault(part, {}).setdefault(label, {})[model] = scores
        return found

    results = by_part(None)[0]
    return Evaluation(
        opponents=opponents,
        results=results,
        segments=[
            Segment(column=column, value=values[part] if part >= 0 else None, results=found)
            for at, (column, values) in enumerate(segments.items())
            for part, found in sorted(by_part(at).items(), key=lambda entry: (entry[0] < 0, entry[0]))
        ],
        bins={model: bins for model, bins in board.bins.items() if model != ANCHOR},
    )
