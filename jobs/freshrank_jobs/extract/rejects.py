"""Stores unusable rows with their reasons, and refuses a day that has too many."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

from freshrank.errors import InputError
from freshrank.logs.rejections import Reason, Rejection
from freshrank.periods import Period
from freshrank.spec import Spec
from freshrank.storage.files import staged_file
from freshrank.storage.location import Location
from freshrank.storage.transfers import filling
from freshrank_jobs.extract.columns import AS_LOGGED, REJECTED, SIGNED_LABELS
from freshrank_jobs.extract.frames import PATH, from_url
from freshrank_jobs.extract.shaping import FILTERED
from freshrank_jobs.extract.survey import DAY, DaySurvey

# Past these, the spec does not fit the logs. Fewer rejected rows are for the data checks, which see no undated ones.
MAX_REJECTED_SHARE, MAX_UNDATED_SHARE = 0.5, 0.1
KEPT_ROWS, KEPT_CHARACTERS = 20_000, 5000


@dataclass(frozen=True)
class Reject:
    day: Period | None
    rejection: Rejection
    file: str
    row: str  # the line if it is malformed, and else the columns that the spec uses, in JSON

    @classmethod
    def of(cls, day: Period | None, code: str, url: str, row: str) -> "Reject":
        return cls(day, Rejection.from_code(code), str(from_url(url)) if url else "the query's result", row)

    @property
    def example(self) -> str:
        """Quote the unusable value if the reason concerns one column, and otherwise the whole row."""
        name = self.rejection.column
        if self.rejection.reason is not Reason.BAD_LABEL:
            with suppress(ValueError, KeyError, TypeError):
                return f"{self.file} has {json.loads(self.row)[name]!r:.100} in {name}"
        return f"{self.file} has {self.row!r:.200}"


def collect(rows: DataFrame, found: Mapping[Period | None, DaySurvey], own_day: Period) -> list[Reject]:
    """Fetch up to KEPT_ROWS rejected rows, beginning with those of the run's own day and those without a day."""
    rejected, kept = rows.where(sql.col(REJECTED) != FILTERED), list[Reject]()
    days = [day for day, content in found.items() if content.rejected]
    for group in ([day for day in days if (day in (own_day, None)) == first] for first in (True, False)):
        if group:
            wanted = sql.coalesce(DAY, sql.lit("")).isin([day or "" for day in group])
            some = rejected.where(wanted).select(DAY, REJECTED, PATH, sql.substring(AS_LOGGED, 1, KEPT_CHARACTERS))
            for day, reason, url, row in some.limit(KEPT_ROWS - len(kept)).collect():
                kept.append(Reject.of(day, reason, url, row))
    return kept


def keep(rejects: list[Reject], folder: Location, name: str) -> None:
    lines = ({"day": each.day, "reason": str(each.rejection), "file": each.file, "row": each.row} for each in rejects)
    with filling(folder) as local, staged_file(local / name) as attempt:
        attempt.write_text("".join(json.dumps(line) + "\n" for line in lines), encoding="utf-8")


def require_fit(content: DaySurvey, total: int, most: float, what: str, rejects: list[Reject]) -> None:
    """Refuse the rows if too many are unusable, or if any has a number that could be read in two ways."""
    rejected = content.rejected.total()
    ambiguous = [each for each in content.rejected if each.reason is Reason.AMBIGUOUS_COMMA]
    if rejected <= most * total and not ambiguous:
        return
    reasons = "; ".join(f"{reason} in {rows:,}" for reason, rows in content.rejected.most_common(3))
    worst = (ambiguous or [content.rejected.most_common(1)[0][0]])[0]
    example = next((f" For example, {reject.example}." for reject in rejects if reject.rejection == worst), "")
    share = f", which is over {most:.0%}" if rejected > most * total else ""
    raise InputError(f"{rejected:,} of the {total:,} {what} are unusable{share}: {reasons}.{example} {worst.remedy}.")


def require_plain_labels(spec: Spec, content: DaySurvey, what: str) -> None:
    for at, (name, source) in enumerate(list(spec.labels.items())[:SIGNED_LABELS]):
        if content.signs >> 2 * at & 3 == 3:
            raise InputError(
                f"The label {name} is 0 in some {what} and -1 in others, so -1 may mean unknown. "
                f"Make the label `{source} > 0`, or drop those rows with logs.where."
            )
