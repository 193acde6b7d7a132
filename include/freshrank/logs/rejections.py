"""The reasons for which a row of the logs is rejected. Code branches on the reason, and people read its message."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Self


class Reason(Enum):
    """Each value is the message and the remedy. Manifests count rows by message, so changing one changes revisions."""

    MALFORMED = "the line is malformed", "Correct the logs, or `delimiter` and `columns`"
    NOT_A_TIME = "{column} is not a time", "Set logs.time_format, to dd/MM/yyyy HH:mm or MM/dd/yyyy HH:mm, say"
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
        """The text that stands for this rejection in a Spark column."""
        return f"{self.reason.name}:{self.count}:{self.column}"

    @classmethod
    def from_code(cls, code: str) -> Self:
        reason, count, column = code.split(":", 2)
        return cls(Reason[reason], column, int(count))


def by_message(counts: Mapping[Rejection, int]) -> dict[str, int]:
    return {str(rejection): rows for rejection, rows in counts.items()}
