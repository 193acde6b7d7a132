"""Lists files in the same way on this machine and on a server."""

import glob
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from freshrank.errors import FreshrankError, InputError
from freshrank.storage.location import Location, Remote, is_url


def matches(pattern: str) -> Sequence[Location]:
    if is_url(pattern):
        return Remote.parse(pattern).matches()
    return [Path(found) for found in glob.glob(pattern)]  # noqa: PTH207


def files_under(root: Location) -> list[tuple[Location, int, int]]:
    """List the files under `root`, each with its size and its modification time in nanoseconds."""
    if isinstance(root, Remote):
        return [(file, entry.size, entry.modified_ns) for file, entry in root.files().items()]
    found: list[tuple[Location, int, int]] = []
    for file in filter(Path.is_file, (root, *root.rglob("*"))):
        with suppress(FileNotFoundError):  # A writer's temporary file.
            found.append((file, (stat := file.stat()).st_size, stat.st_mtime_ns))
    return found


def read_error(message: str, on_a_server: bool) -> FreshrankError:
    """Make the error for an unreadable file. It is retryable on a server, where an outage looks the same."""
    return FreshrankError(f"{message} If it is sound, check its server.") if on_a_server else InputError(message)
