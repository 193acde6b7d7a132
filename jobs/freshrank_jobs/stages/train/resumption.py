"""Checkpoints from between two passes, which a retry goes on from."""

import logging
from collections.abc import Iterable
from pathlib import Path

from freshrank import bulk
from freshrank.errors import FreshrankError, gist
from freshrank.runs import Run
from freshrank.storage import Document

log = logging.getLogger("freshrank")
REACHED = "reached.json"


class Reached(Document):
    progress: dict[str, int | float]


def kept(run: Run) -> list[Path]:
    """Oldest first."""
    return sorted(run.progress.glob("[0-9]*"))


def keep(run: Run, folder: Path, progress: dict[str, int | float]) -> None:
    """Training goes on if this fails: all that is lost is time, and only if training fails too."""
    earlier = kept(run)
    try:
        Reached(progress=progress).write(folder / REACHED)
        bulk.publish_copy(run.workspace, folder, run.progress / f"{progress['shards']:09}")
        forget(run, earlier)
    except (FreshrankError, OSError) as error:
        log.warning("A checkpoint was not kept: %s", gist(error))
    finally:
        (folder / REACHED).unlink(missing_ok=True)


def restore(checkpoint: Path, folder: Path) -> dict[str, int | float]:
    bulk.copy_out(checkpoint, folder)
    progress = Reached.read(folder / REACHED).progress
    (folder / REACHED).unlink()
    return progress


def forget(run: Run, checkpoints: Iterable[Path]) -> None:
    for checkpoint in checkpoints:
        bulk.discard(run.workspace, checkpoint)
