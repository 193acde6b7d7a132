"""One worker's part in training a plan. The worker of rank 0 chooses the epochs, calibrates and publishes."""

import logging
import math
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import copy_context
from datetime import UTC, datetime
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import numpy as np
import tensorflow as tf

from freshrank import __version__
from freshrank.errors import DamagedError, FreshrankError, PermanentError, error_summary
from freshrank.evaluation.results import Drift, log_odds
from freshrank.evaluation.scored import Array, Scored
from freshrank.labels.kinds import Binary, labels_named
from freshrank.lifecycle.plan import Plan, batch_size_on
from freshrank.records.manifest import Slice, sample_of
from freshrank.settings import Settings
from freshrank.state.runs import PROFILE, Epochs, Retirement, Run, Training
from freshrank.storage.documents import Document
from freshrank.storage.files import scratch
from freshrank_jobs.meters import gpu_busy_share, readings
from freshrank_models.distributed import devices
from freshrank_models.distributed.workers import WorkerGroup
from freshrank_models.embedding.table import DiskTable
from freshrank_models.scorer import Scorer
from freshrank_models.training import checkpoint
from freshrank_models.training.epochs import search_epochs, split_for_search
from freshrank_models.training.passes import Limits
from freshrank_models.training.starts import start
from freshrank_models.training.trainer import BetweenPasses, Progress, Trainer, learn

log = logging.getLogger("freshrank")
SECONDS_BETWEEN_REPORTS = 15
PROFILED_STEPS = 64
CURVE_POINTS = 100

REACHED = "reached.json"
CALIBRATION_ROWS = 200_000


def learn_plan(run: Run, settings: Settings, workers: WorkerGroup = WorkerGroup(), on_this_host: int = 1) -> None:
    plan, leading = run.plan, workers.rank == 0
    devices.find_gpus(required=plan.spec.train.require_gpu)
    epochs = int(workers.each([_epochs(run, settings) if leading else 0])[0, 0])
    reports = list[Progress]()
    with (
        run.checkpoint.staged() if leading else scratch() as folder,
        nullcontext(folder) if workers.size == 1 else scratch() as share,
    ):
        trainer, table, resumed = _begin(run, share, workers)
        device = trainer.device
        limits = _agree(trainer, resumed, settings, on_this_host)
        batch_size = batch_size_on(plan, workers.size, accelerated=device != "CPU")
        where = f"the {device}" if workers.size == 1 else f"{workers.size} {device} workers"
        log.info("%s Learning %s rows on %s, %s a batch.", plan.start, f"{plan.train_rows:,}", where, batch_size)
        reports.append(resumed)
        with (
            readings(gpu_busy_share if device == "GPU" else lambda: math.nan) as busy,
            _watching(folder / PROFILE if settings.profile and leading else None, reports) as report,
        ):
            done = learn(
                trainer,
                table,
                run.workspace.records,
                plan.train,
                epochs=epochs,
                batch_size=batch_size,
                limits=limits,
                resumed=resumed,
                report=report,
                between_passes=_keeping(run, trainer, table, folder, settings.checkpoint_seconds),
            )
        checkpoint.save(trainer, folder)
        checkpoint.collect_table(table, folder, workers)
        offsets = _calibrate(run, trainer, folder, limits) if leading and plan.parent is None else {}
        training = Training(
            rows=done.rows // epochs,
            steps=done.steps,
            passes=done.passes,
            loss=done.loss,
            keys=int(workers.each([len(table.key_map.keys)]).sum()),
            rows_per_second=done.rows / done.seconds,
            input_wait=done.waited / done.seconds,
            gpu_busy=fmean(busy),
            device=device,
            workers=workers.size,
            batch_size=batch_size,
            epochs=epochs,
            loss_curve=_loss_curve(reports),
            offsets=offsets,
        )
        if leading:
            run.put(training)


def _calibrate(run: Run, trainer: Trainer, folder: Path, limits: Limits) -> dict[str, float]:
    """Add the offsets to the biases of the checkpoint in `folder`, from which every later score is made."""
    scorer = Scorer(checkpoint.load(folder), run.workspace.records, limits.cache_bytes)
    offsets = dict(_offsets(run.plan, Scored.joined(scorer.batches(sample_of(run.plan.holdout, CALIBRATION_ROWS)))))
    if offsets:
        trainer.ranker.bias.assign_add([offsets.get(label, 0.0) for label in run.plan.spec.labels])
        checkpoint.save(trainer, folder)
    return offsets


def _epochs(run: Run, settings: Settings) -> int:
    """Return the spec's number of epochs, or search for the best on this worker alone."""
    plan = run.plan
    if (chosen := run.get(Epochs)) is not None:
        return chosen.count
    if plan.spec.train.epochs != "auto":
        return plan.spec.train.epochs
    if run.partial_checkpoints() or (split := split_for_search(plan.train)) is None:
        return 1
    with scratch() as folder:
        trainer, table = _started(run, split[0], folder, WorkerGroup())
        limits = Limits(settings.table_memory, settings.cache_size)
        count, losses = search_epochs(trainer, table, run.workspace.records, split, plan.batch_size, limits)
    log.info(
        "The held-back loss after each epoch is %s, so the run makes %s.", [round(loss, 4) for loss in losses], count
    )
    run.put(Epochs(count=count, held_back_losses=losses))
    return count


def _loss_curve(reports: list[Progress]) -> list[tuple[int, float]]:
    points = [reports[at] for at in np.unique(np.linspace(0, len(reports) - 1, CURVE_POINTS + 1).astype(int))]
    return [
        (b.steps, (b.summed_loss - a.summed_loss) / (b.rows - a.rows)) for a, b in pairwise(points) if b.rows > a.rows
    ]


def _begin(run: Run, folder: Path, workers: WorkerGroup) -> tuple[Trainer, DiskTable, Progress]:
    """Set up the model to train. `folder` gets this worker's share of the table."""
    plan = run.plan
    if earlier := run.partial_checkpoints():
        try:
            with earlier[-1].on_disk() as kept:
                resumed = Reached.read(kept / REACHED).progress
                trainer, whole = checkpoint.resume(kept, plan.spec.train, workers)
                table = checkpoint.take_share(whole, folder, workers)
        except PermanentError:
            for blob in earlier:
                blob.discard()
            raise FreshrankError(
                f"{earlier[-1].name} was damaged, and is gone. A retry trains from the start."
            ) from None
        log.info("Going on after pass %s, with %s rows learnt.", resumed.passes, f"{resumed.rows:,}")
        return trainer, table, resumed
    return *_started(run, plan.train, folder, workers), Progress()


def _started(run: Run, slices: Sequence[Slice], folder: Path, workers: WorkerGroup) -> tuple[Trainer, DiskTable]:
    plan, records = run.plan, run.workspace.records
    if plan.parent is None:
        return start(folder, records, slices, plan.spec, None, workers)
    parent = Run(run.workspace, plan.parent.run)
    try:
        with parent.checkpoint.on_disk() as inherited:
            return start(folder, records, slices, plan.spec, inherited, workers, plan.new_features)
    except DamagedError as error:
        if parent.checkpoint.exists():  # One that is missing may only not be mounted here, and `plan` can tell.
            parent.put(Retirement(at=datetime.now(UTC), damaged=True))
        raise DamagedError(
            f"No run can go on from version {plan.parent.version}. {error} "
            "Run the day again from `plan`: it then starts without that checkpoint, and is still compared with the "
            "live version."
        ) from None


def _agree(trainer: Trainer, resumed: Progress, settings: Settings, on_this_host: int) -> Limits:
    """Check that all workers start alike, and return the tightest host's limits, so that all cut the same passes."""
    table_bytes = settings.table_memory // (1 if trainer.device == "GPU" else on_this_host)
    start = zlib.crc32(f"{__version__} {trainer.device} {resumed.shards}".encode())
    everyones = trainer.workers.each([table_bytes, settings.cache_size // on_this_host, start])
    if (everyones[:, 2] != start).any():
        raise PermanentError(
            "The training workers did not start alike. Install the same freshrank on every host, "
            "and give GPUs to all of them or to none."
        )
    return Limits(*everyones[:, :2].min(0).tolist())


def _keeping(run: Run, trainer: Trainer, table: DiskTable, folder: Path, seconds: float) -> BetweenPasses:
    """Return the hook that keeps partial checkpoints. Copying stalls training, so it gets a tenth of the time."""
    workers, due = trainer.workers, time.monotonic() + seconds

    def keep(progress: Progress) -> None:
        nonlocal due
        began = time.monotonic()
        checkpoint.collect_table(table, folder, workers.on("passes"))
        if workers.rank == 0:
            _publish_partial(run, folder, progress)
        due = began + (seconds and max(seconds, 10 * (time.monotonic() - began)))

    def between_passes(progress: Progress) -> Callable[[], None] | None:
        if not workers.each([time.monotonic() >= due])[0, 0]:  # The first worker's clock decides for all.
            return None
        checkpoint.save(trainer, folder)
        return partial(copy_context().run, keep, progress)  # It runs on another thread, under this one's leases.

    return between_passes


@contextmanager
def _watching(profile: Path | None, reports: list[Progress]) -> Iterator[Callable[[Progress], None]]:
    """Yield a callback that logs and keeps progress. If `profile` is a folder, trace the first steps into it."""
    last = time.monotonic()

    def report(progress: Progress) -> None:
        nonlocal last
        reports.append(progress)
        if progress.steps >= PROFILED_STEPS:
            tracing.close()
        if time.monotonic() - last >= SECONDS_BETWEEN_REPORTS:
            last = time.monotonic()
            log.info("%s rows learnt, loss %.4f", f"{progress.rows:,}", progress.loss)

    with ExitStack() as tracing:
        if profile:
            tracing.enter_context(tf.profiler.experimental.Profile(str(profile)))
        yield report


class Reached(Document):
    """How far training had come at a partial checkpoint."""

    progress: Progress


def _publish_partial(run: Run, folder: Path, progress: Progress) -> None:
    """Publish a copy of the checkpoint in `folder`. Training goes on if this fails, since only time is at stake."""
    try:
        earlier, newest = run.partial_checkpoints(), run.partial_checkpoint(progress.shards)
        Reached(progress=progress).write(folder / REACHED)
        newest.publish_copy(folder)
        for blob in earlier:
            if blob != newest:
                blob.discard()
    except (FreshrankError, OSError) as error:
        log.warning("A checkpoint was not kept: %s", error_summary(error))
    finally:
        (folder / REACHED).unlink(missing_ok=True)


def _offsets(plan: Plan, scored: Scored) -> Iterator[tuple[str, float]]:
    """Give an offset to each label whose scores are beyond gate.max_miscalibration, if that brings them closer.

    A model that has learnt few rows can rank well and still be off on newer ones, whose hours or counts it has never
    seen. An offset to the log odds changes no ranking. It is taken from the training rows' rate, not fitted to the
    holdout, so the holdout still tests it, and labels that are missing from the newest rows cannot pull the model down.
    """
    for at, label in enumerate(labels_named(plan.spec.labels)):
        known = scored.only(label.is_known(scored.labels[:, at]) & (scored.weights > 0))
        is_true, scores, weights = known.labels[:, at] == 1, known.as_logged[:, at].astype(np.float64), known.weights
        if not isinstance(label, Binary) or is_true.all() or not is_true.any():
            continue
        judged = log_odds(np.average(is_true, weights=weights))
        # The slices count rows, and the model has learnt their weights.
        weighting = judged - log_odds(is_true.mean())
        learnt = log_odds(Drift.of(plan.train, plan.holdout, at).rate) + weighting
        off = abs(log_odds(np.average(scores, weights=weights)) - judged)
        if off > max(math.log1p(plan.spec.gate.max_miscalibration), abs(learnt - judged)) and math.isfinite(learnt):
            yield label.name, _offset_to(learnt, label.logit(scores), weights)


def _offset_to(target: float, logits: Array, weights: Array) -> float:
    """Solve for the offset after which the mean score has these log odds."""
    from scipy.optimize import brentq
    from scipy.special import expit

    return float(brentq(lambda offset: np.average(expit(logits + offset), weights=weights) - expit(target), -60, 60))
