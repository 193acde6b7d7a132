"""The epoch search, which chooses how many times to learn a run's rows by trying it on all but the newest."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from freshrank.evaluation.scored import Scored
from freshrank.labels.kinds import Label, row_losses
from freshrank.records.manifest import Records, Slice
from freshrank_models.embedding.table import DiskTable
from freshrank_models.inputs.pipeline import are_worth_keeping
from freshrank_models.scorer import Scorer
from freshrank_models.training import checkpoint
from freshrank_models.training.passes import Limits
from freshrank_models.training.trainer import Trainer, learn

MOST_EPOCHS = 8
# A run learns at most so many rows over all its epochs, so a large one makes a single pass and no search.
MOST_ROWS = 4_000_000
HELD_BACK_SHARE, LEAST_OF_EACH_CLASS = 0.1, 200


def split_for_search(slices: Sequence[Slice]) -> tuple[Sequence[Slice], Sequence[Slice]] | None:
    """Return the slices to learn and those to hold back, or None if the run is too large or too small for a search."""
    total, rows, known, positives = sum(part.rows for part in slices), 0, 0, 0
    if 2 * total > MOST_ROWS:
        return None
    for held, part in enumerate(reversed(slices), 1):
        rows, known, positives = rows + part.rows, known + part.known(0), positives + part.positives()
        if 3 * rows > total:
            break
        if rows >= HELD_BACK_SHARE * total and min(positives, known - positives) >= LEAST_OF_EACH_CLASS:
            return slices[:-held], slices[-held:]
    return None


def search_epochs(
    trainer: Trainer,
    table: DiskTable,
    records: Records,
    split: tuple[Sequence[Slice], Sequence[Slice]],
    batch_size: int,
    limits: Limits,
) -> tuple[int, list[float]]:
    """Train until an epoch no longer clearly lowers the held-back loss. Return how many did, and each one's loss."""
    learnt, held_back = split
    checkpoint.save(trainer, table.folder)
    scorer = Scorer(checkpoint.load(table.folder), records)
    batches, losses = list(scorer.read(held_back)), list[NDArray[np.float64]]()
    kept = dict[int, tf.data.Dataset]() if are_worth_keeping(trainer.ranker.schema, learnt) else None
    for _ in range(min(MOST_EPOCHS, MOST_ROWS // sum(part.rows for part in (*learnt, *held_back)))):
        learn(trainer, table, records, learnt, batch_size=batch_size, limits=limits, kept=kept)
        scorer.ranker.table.values.assign(table.values())
        checkpoint.restore(scorer.ranker.weights, trainer.ranker.weights)
        losses.append(_losses(trainer.ranker.labels, Scored.joined(map(scorer.scored, batches))))
        if len(losses) > 1 and not _is_clearly_lower(losses[-1], losses[-2]):
            return len(losses) - 1, [float(by_row.mean()) for by_row in losses]
    return len(losses), [float(by_row.mean()) for by_row in losses]


def _losses(labels: Sequence[Label], scored: Scored) -> NDArray[np.float64]:
    logits = [label.logit(outputs) for label, outputs in zip(labels, scored.as_logged.T, strict=True)]
    values, weights = scored.labels.T.astype(np.float64), tf.constant(scored.weights, tf.float64)
    return np.asarray(row_losses(labels, logits, list(values), weights, tf))


def _is_clearly_lower(now: NDArray[np.float64], before: NDArray[np.float64]) -> bool:
    return bool((before - now).mean() > (before - now).std() / np.sqrt(len(now)))
