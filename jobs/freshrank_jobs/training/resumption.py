"""Keeps and restores partial checkpoints, which are taken between passes so that a retry can resume."""

import logging
from pathlib import Path

from freshrank.errors import FreshrankError, error_summary
from freshrank.state.runs import Run
from freshrank.storage.documents import Document

log = logging.getLogger("freshrank")

REACHED = "reached.json"


class Reached(Document):
    progress: dict[str, int | float]


def keep(run: Run, folder: Path, progress: dict[str, int | float]) -> None:
    """Publish a copy of the checkpoint in `folder`. Training goes on if this fails, since only time is at stake."""
    try:
        earlier, newest = run.partial_checkpoints(), run.partial_checkpoint(int(progress["shards"]))
        Reached(progress=progress).write(folder / REACHED)
        newest.publish_copy(folder)
        for blob in earlier:
            if blob != newest:
                blob.discard()
    except (FreshrankError, OSError) as error:
        log.warning("A checkpoint was not kept: %s", error_summary(error))
    finally:
        (folder / REACHED).unlink(missing_ok=True)


def reached(folder: Path) -> dict[str, int | float]:
    """Return how far training had come at the partial checkpoint in `folder`."""
    return Reached.read(folder / REACHED).progress
