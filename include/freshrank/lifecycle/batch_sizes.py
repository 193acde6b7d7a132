"""Chooses the batch size where the spec leaves it open: from the rows when planning, and then from the devices."""

import math

from freshrank.lifecycle.plan import Plan

# One pass needs a few hundred steps to converge.
TARGET_STEPS = 256
# A larger batch is no faster per row on a CPU, while a GPU spends most of a smaller one on starting its kernels.
SMALLEST, LARGEST_ON_A_CPU, LARGEST_ON_AN_ACCELERATOR = 32, 4096, 65_536
# A run of fewer steps is over in seconds anyway, so its batch is not grown for speed.
STEPS_AFTER_GROWING = 2048


def batch_size_for(rows: int) -> int:
    return min(_power_of_two(max(rows / TARGET_STEPS, SMALLEST)), LARGEST_ON_A_CPU)


def batch_size_on(plan: Plan, workers: int, accelerated: bool) -> int:
    """Return the batch of all workers together. It is the plan's, or larger if the run is long and they have room."""
    if plan.spec.train.batch_size:
        return plan.batch_size
    largest = LARGEST_ON_AN_ACCELERATOR if accelerated else LARGEST_ON_A_CPU
    each = plan.train_rows * plan.spec.train.keep_negatives / STEPS_AFTER_GROWING / workers
    return max(plan.batch_size, workers * min(_power_of_two(each), largest)) if each >= 1 else plan.batch_size


def _power_of_two(most: float) -> int:
    return 1 << int(math.log2(most))
