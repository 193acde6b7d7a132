"""One worker's part in learning a plan. The first publishes the checkpoints."""

import logging
import math
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import asdict
from functools import partial
from importlib.metadata import version
from pathlib import Path
from statistics import fmean

import tensorflow as tf
from pydantic import TypeAdapter

from freshrank import bulk
from freshrank.errors import FreshrankError, PermanentError
from freshrank.runs import Run, Training
from freshrank.scratch import scratch
from freshrank.settings import Settings
from freshrank_jobs.stages.meters import gpu_busy_share, readings
from freshrank_jobs.stages.train import resumption
from freshrank_models import checkpoint, devices
from freshrank_models.disk_table import DiskTable
from freshrank_models.learning import BetweenPasses, learn
from freshrank_models.pass_cutting import Limits
from freshrank_models.starts import start
from freshrank_models.team import Team
from freshrank_models.trainer import Progress, Trainer

log = logging.getLogger("freshrank")
SECONDS_BETWEEN_REPORTS = 15
PROFILED_STEPS = 64


def learn_plan(run: Run, settings: Settings, team: Team = Team(), on_this_host: int = 1) -> None:
    plan, leading = run.plan, team.rank == 0
    if plan.spec.train.require_gpu:
        devices.require_gpu()
    at_hand = run.training_file.name, run.profile.name
    with bulk.staged(run.workspace, run.checkpoint, at_hand) if leading else scratch() as folder:
        trainer, table, resumed = _begin(run, folder, team)
        device = trainer.device
        limits = _agree(trainer, table, resumed, settings, on_this_host)
        where = f"the {device}" if team.size == 1 else f"{team.size} {device} workers"
        log.info("%s Learning %s rows on %s, %s a batch.", plan.start, f"{plan.train_rows:,}", where, plan.batch_size)
        with (
            readings(gpu_busy_share if device == "GPU" else lambda: math.nan) as busy,
            _watching(folder / run.profile.name if settings.profile and leading else None) as report,
        ):
            done = learn(
                trainer,
                table,
                run.workspace.records,
                plan.train,
                batch_size=plan.batch_size,
                limits=limits,
                keep_negatives=plan.spec.train.keep_negatives,
                resumed=resumed,
                report=report,
                between_passes=_keeping(run, trainer, folder, settings.checkpoint_seconds if leading else math.inf),
            )
        checkpoint.save(trainer, folder)
        Training(
            rows=done.rows,
            steps=done.steps,
            passes=done.passes,
            loss=done.loss,
            keys=len(table.key_map.keys),
            rows_per_second=done.rows / done.seconds,
            input_wait=done.waited / done.seconds,
            gpu_busy=fmean(busy),
            device=device,
            workers=team.size,
        ).write(folder / run.training_file.name)


def _begin(run: Run, folder: Path, team: Team) -> tuple[Trainer, DiskTable, Progress]:
    """Every worker comes to the same start by itself."""
    plan = run.plan
    if earlier := resumption.kept(run):
        try:
            resumed = TypeAdapter(Progress).validate_python(resumption.restore(earlier[-1], folder))
            trainer, table = checkpoint.resume(folder, plan.spec.train.mixed_precision, team)
        except PermanentError:
            with suppress(FileNotFoundError):  # Another worker was quicker.
                resumption.forget(run, earlier)
            raise FreshrankError(f"{earlier[-1]} was damaged, and is gone. A retry trains from the start.") from None
        log.info("Going on after pass %s, with %s rows learnt.", resumed.passes, f"{resumed.rows:,}")
        return trainer, table, resumed
    with bulk.on_disk(Run(run.workspace, plan.parent.run).checkpoint) if plan.parent else nullcontext() as parent:
        return *start(folder, run.workspace.records, plan.train, plan.spec, parent, team), Progress()


def _agree(trainer: Trainer, table: DiskTable, resumed: Progress, settings: Settings, on_this_host: int) -> Limits:
    """All must cut the same passes, so the tightest host's limits hold."""
    table_bytes = settings.table_memory // (1 if trainer.device == "GPU" else on_this_host)
    start = zlib.crc32(table.key_map.keys.data, zlib.crc32(f"{version('freshrank')} {resumed.shards}".encode()))
    everyones = trainer.team.each([table_bytes, settings.cache_size // on_this_host, start])
    if (everyones[:, 2] != start).any():
        raise PermanentError("The training workers did not start alike. Install the same freshrank on every host.")
    return Limits(*everyones[:, :2].min(0).tolist())


def _keeping(run: Run, trainer: Trainer, folder: Path, seconds: float) -> BetweenPasses:
    """Copying a large table holds up the next pass but one, so it is never given more than a tenth of the time."""
    due = time.monotonic() + seconds

    def keep(progress: Progress) -> None:
        nonlocal due
        began = time.monotonic()
        resumption.keep(run, folder, asdict(progress))
        due = began + (seconds and max(seconds, 10 * (time.monotonic() - began)))

    def between_passes(progress: Progress) -> Callable[[], None] | None:
        if time.monotonic() < due:
            return None
        checkpoint.save(trainer, folder)
        return partial(keep, progress)

    return between_passes


@contextmanager
def _watching(profile: Path | None) -> Iterator[Callable[[Progress], None]]:
    """Logs progress now and then, and traces the first steps if there is a folder for that."""
    last = time.monotonic()

    def report(progress: Progress) -> None:
        nonlocal last
        if progress.steps >= PROFILED_STEPS:
            tracing.close()
        if time.monotonic() - last >= SECONDS_BETWEEN_REPORTS:
            last = time.monotonic()
            log.info("%s rows learnt, loss %.4f", f"{progress.rows:,}", progress.loss)

    with ExitStack() as tracing:
        if profile:
            tracing.enter_context(tf.profiler.experimental.Profile(str(profile)))
        yield report
