"""The usual Spark datetime patterns, each with its code for strptime, so that they can be tried without Spark."""

import pyarrow as pa
import pyarrow.compute as pc

from freshrank.logs.ids import as_text

COMPACT = {
    "yyyyMMddHHmmss": "%Y%m%d%H%M%S",
    "yyyyMMddHHmm": "%Y%m%d%H%M",
    "yyyyMMddHH": "%Y%m%d%H",
    "yyyyMMdd": "%Y%m%d",
    "yyMMddHH": "%y%m%d%H",
}
DATES = {
    pattern.replace("/", mark): code.replace("/", mark)
    for mark in "/.-"
    for pattern, code in {
        "d/M/yyyy": "%d/%m/%Y",
        "M/d/yyyy": "%m/%d/%Y",
        "yyyy/M/d": "%Y/%m/%d",
        "d/M/yy": "%d/%m/%y",
        "M/d/yy": "%m/%d/%y",
    }.items()
} | {"d MMM yyyy": "%d %b %Y", "MMM d, yyyy": "%b %d, %Y", "d-MMM-yyyy": "%d-%b-%Y"}
_CLOCKS = {"": "", " H:mm": " %H:%M", " H:mm:ss": " %H:%M:%S", " h:mm a": " %I:%M %p", " h:mm:ss a": " %I:%M:%S %p"}
SPELT = {date + clock: a + b for date, a in DATES.items() for clock, b in _CLOCKS.items()}
SPELT["dd/MMM/yyyy:HH:mm:ss Z"] = "%d/%b/%Y:%H:%M:%S %z"
PATTERNS = COMPACT | SPELT


def parsed(values: pa.Array, pattern: str) -> pa.Array:
    """Read times that are written in one of PATTERNS. Other values become null."""
    return pc.strptime(pc.utf8_trim_whitespace(as_text(values)), PATTERNS[pattern], "s", error_is_null=True)
