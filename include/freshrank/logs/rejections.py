"""The reasons for which a row of the logs is rejected. Code branches on the reason, and people read its message."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Self

# These stand in place of a rejection's code for a row that `logs.where` does not keep, and for a copy of another.
FILTERED, DUPLICATE = "filtered", "duplicate"


class Reason(Enum):
    """Each value is the message and the remedy. Manifests count rows by message, so changing one changes revisions."""

    MALFORMED = "the line is malformed", "Correct the logs, or `delimiter` and `columns`"
    NOT_TEXT = "the line is not in the file's encoding", "Correct the logs, or set `encoding`"
    MISFIT = "{column} has another shape than in other rows", "Correct the logs: it is one value, a list or an object"
    NOT_A_TIME = (
        "{column} is not a time",
        "Set logs.time_format, to dd/MM/yyyy HH:mm, yyyyMMddHHmmss or spreadsheet, say",
    )
    LOST_DIGITS = (
        "{column} is an id that has lost digits as a float",
        "Have it logged as text or as an integer, since the digits cannot be recovered",
    )
    NOT_A_LIST = "{column} is not a list", "Correct the logs, or the spec"
    TOO_LONG = "{column} has over {count:,} characters", "Correct the logs, or shorten it in logs.derive"
    FAILED_CAST = "{column} has a cast that fails", "Correct the logs, or use try_cast to have such values missing"
    NOT_A_NUMBER = "{column} is not a number", "Correct the logs, or list the column under features.categorical"
    AMBIGUOUS_COMMA = (
        "{column} has a comma that may or may not be a decimal mark",
        'Set logs.decimal to "," if it is, and to "." if it groups thousands',
    )
    NOT_A_VECTOR = "{column} is not a list of {count} numbers", "Correct the logs, or the spec"
    LIST_TOO_LONG = "{column} has over {count:,} items", "Correct the logs, or set the feature's max_length"
    EMPTY_LIST = "{column} is empty", "Correct the logs, or the spec"
    STRAY_CLICK = "{column} has an item that was not shown", "Correct the logs, or the spec"
    BAD_LABEL = (
        "the label {column} is not true or false",
        "Correct the logs, or make the label a condition, such as `clicks > 0`",
    )
    BAD_WEIGHT = "the weight is not a number from 0 to 1e9", "Correct the logs, or the spec"


@dataclass(frozen=True)
class Rejection:
    reason: Reason
    column: str = ""  # or the label's name
    count: int = 0

    def __str__(self) -> str:
        template: str = self.reason.value[0]
        return template.format(column=self.column, count=self.count)

    @property
    def remedy(self) -> str:
        return self.reason.value[1]

    @property
    def code(self) -> str:
        """The text that stands for this rejection in a column."""
        return f"{self.reason.name}:{self.count}:{self.column}"

    @classmethod
    def from_code(cls, code: str) -> Self:
        reason, count, column = code.split(":", 2)
        return cls(Reason[reason], column, int(count))


def by_message(counts: Mapping[Rejection, int]) -> dict[str, int]:
    return {str(rejection): rows for rejection, rows in counts.items()}
