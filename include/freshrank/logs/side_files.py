"""Tells data from the markers, manifests, notes and unfinished files that exports leave beside it."""

import re
from collections.abc import Collection, Mapping
from itertools import zip_longest

from freshrank.storage.location import Location

UNFINISHED = re.compile(r"\.(te?mp|in-?progress(\..*)?|partial|[a-z]+\.part|filepart|crdownload|_copying_)$", re.I)
# These never hold rows.
_NO_ROWS = re.compile(
    r"\.(metadata|meta|crc|md5|sha\d*(sum)?|checksum|done|ok|success|flag|lock|ctl|avsc|ddl|sql|md|ya?ml|html|pdf)$"
    r"|_\$folder\$$|^_?(success|done|completed?|finished|ready|(md5|sha\d+)sums|\.ds_store|thumbs\.db|desktop\.ini)$"
    r"|^_(common_)?metadata$|^_(started|committed)_",
    re.I,
)
_DESCRIPTION = (
    "manifest|schema|readme|metadata|licen[cs]e|checksums?|summary|notes|(?<![a-z])(files|info|stats|(row)?counts?)"
)
_NAMED_FOR_DESCRIPTION = re.compile(rf"({_DESCRIPTION})(?![a-z])(?!.*\.(parquet|orc|avro))", re.I)
_ONLY_DESCRIPTION = re.compile(rf"({_DESCRIPTION})(\.(json|txt|xml))?", re.I)


def sort_out(sizes: Mapping[Location, int], pattern: Location) -> tuple[list[Location], list[Location]]:
    """Return the data files, and the others that might hold rows. A name that the pattern spells out is data."""
    data, doubtful, unread = list[Location](), list[Location](), list[Location]()
    for file in sizes:
        if _is_unasked(_NO_ROWS, file, pattern):
            continue
        steps = zip_longest(file.parts, pattern.parts, fillvalue="")
        if any(_is_hidden(name) and name[0] != step[:1] for name, step in steps) or _is_unasked(
            UNFINISHED, file, pattern
        ):
            unread.append(file)
        else:
            (doubtful if _is_unasked(_NAMED_FOR_DESCRIPTION, file, pattern) else data).append(file)
    endings, largest = {_ending(file) for file in data}, max(map(sizes.__getitem__, data), default=0)
    descriptions = {
        file
        for file in doubtful
        if _ONLY_DESCRIPTION.fullmatch(file.name)
        or (_ending(file) not in endings and sizes[file] <= largest)
        or ("manifest" in file.name.lower() and _lists_files(file, data))
    }
    return [*data, *(file for file in doubtful if file not in descriptions)], [*unread, *descriptions]


def _is_hidden(name: str) -> bool:
    """As in Spark, a partition such as `_region=eu` is not hidden."""
    return name.startswith((".", "~$")) or (name.startswith("_") and "=" not in name)


def _is_unasked(kind: re.Pattern[str], file: Location, pattern: Location) -> bool:
    return bool(kind.search(file.name)) and not (len(file.parts) == len(pattern.parts) and kind.search(pattern.name))


def _lists_files(file: Location, data: Collection[Location]) -> bool:
    with file.open("rb") as content:
        start = content.read(4096)
    is_list = re.match(rb'\w+://|\{\s*"entries"', start)
    return bool(is_list) or any(len(other.name) > 5 and other.name.encode() in start for other in data)


def _ending(file: Location) -> str:
    _, *suffixes = file.name.lower().split(".")
    return next((suffix for suffix in reversed(suffixes) if suffix not in ("gz", "zst", "bz2", "lz4")), "")
