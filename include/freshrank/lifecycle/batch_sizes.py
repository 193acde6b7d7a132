"""Chooses the batch size where the spec leaves it open: from the rows when planning, and then from the devices."""

import math

from freshrank.lifecycle.plan import Plan

# One pass needs a few hundred steps to converge.
TARGET_STEPS = 256
# A larger batch is no faster per row on a CPU, while a GPU spends most of a smaller one on starting its kernels.
SMALLEST, LARGEST_ON_A_CPU, LARGEST_ON_AN_ACCELERATOR = 32, 4096, 65_536
# A run of fewer steps is over in seconds anyway, so its batch is not grown for speed.
STEPS_AFTER_GROWING = 2048
# A step's memory follows its lookups, so rows that have more than these make smaller batches.
LOOKUPS_A_ROW = 64


def batch_size_for(rows: int) -> int:
    return min(_power_of_two(max(rows / TARGET_STEPS, SMALLEST)), LARGEST_ON_A_CPU)


def batch_size_on(plan: Plan, workers: int, accelerated: bool) -> int:
    """Return the batch of all workers together. It is the plan's, or larger if the run is long and they have room."""
    if plan.spec.train.batch_size:
        return plan.batch_size
    largest = LARGEST_ON_A_CPU
    if accelerated:
        lookups = max((shard.lookups / shard.rows for part in plan.train for shard in part.shards), default=0)
        largest = max(_power_of_two(LARGEST_ON_AN_ACCELERATOR / max(lookups / LOOKUPS_A_ROW, 1)), largest)
    each = plan.train_rows * plan.spec.train.keep_negatives / STEPS_AFTER_GROWING / workers
    return max(plan.batch_size, workers * min(_power_of_two(each), largest))


def _power_of_two(most: float) -> int:
    return 1 << int(math.log2(max(most, 1)))
