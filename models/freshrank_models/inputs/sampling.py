"""Makes random changes to training rows, never to a holdout. Each draw is a hash of the row's id, so it repeats.

No shape depends on a value, so this also runs inside the compiled step.
"""

import numpy as np
import tensorflow as tf

from freshrank.features.kinds import TimePart
from freshrank.labels.kinds import labels_named
from freshrank.records.schema import Schema
from freshrank.spec.common import length_of
from freshrank_models.embedding.lookup import owners_of_items
from freshrank_models.inputs.records import Block

HIDE_ONE_IN, HIDE_TIMES_ONE_IN = 100, 4
HIDDEN_PERCENT_OF_NEW = 90
_THINNING_SEED, _HIDING_SEED, _NOVELTY_SEED, _TIMES_SEED = 1, 2, 3, 4
_GOLDEN, _MIXERS = 0x9E3779B97F4A7C15, ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))


def sample(block: Block, schema: Schema, keep_negatives: float) -> tuple[Block, tf.Tensor]:
    """Return the block as training sees it, and which of its samples are to be learnt."""
    block = hide_new_keys(hide_some_times(hide_some_keys(block), schema), schema)
    return thin_negatives(block, schema, keep_negatives)


def thin_negatives(block: Block, schema: Schema, share: float) -> tuple[Block, tf.Tensor]:
    """Keep this share of the rows that have no positive label, and scale their weights up to make up for the rest.

    Unlike an offset on the logit, that keeps every label calibrated, and leaves nothing for serving to correct.
    """
    if share == 1:
        return block, tf.ones_like(block.weights, tf.bool)
    columns = zip(labels_named(schema.labels), tf.unstack(block.labels, axis=1), strict=True)
    negative = ~tf.reduce_any([label.is_positive(values) for label, values in columns], 0)
    drawn = _draw(block.row_ids, _THINNING_SEED, 1_000_000) < round(share * 1_000_000)
    return block._replace(weights=tf.where(negative, block.weights / share, block.weights)), ~negative | drawn


def hide_some_keys(block: Block) -> Block:
    """Replace a few ids by their field's fallback row. Otherwise a feature with no rare ids would never train it."""
    singles, lists = block.singles.shape[1], block.list_lengths.shape[1]
    hidden = _draw(block.row_ids, _HIDING_SEED, max(HIDE_ONE_IN, 4 * (singles + lists)))[:, None]
    block = block._replace(singles=tf.where(hidden == tf.range(singles), tf.range(singles), block.singles))
    if not lists:
        return block
    fallbacks = tf.reshape(tf.where(hidden == tf.range(singles, singles + lists), hidden, -1), [-1])
    by_item = tf.gather(tf.pad(fallbacks, [[0, 1]]), owners_of_items(block.list_lengths, tf.size(block.list_items)))
    return block._replace(list_items=tf.where(by_item >= 0, by_item, block.list_items))


def hide_some_times(block: Block, schema: Schema) -> Block:
    """Hide the hour and the weekday in many rows, so that their fallback rows come to stand for an average time.

    A young model meets hours and weekdays that it has never learnt, and then all of its traffic gets those rows.
    """
    times = [isinstance(feature, TimePart) for feature in schema.singles]
    if not any(times):
        return block
    draws = _draw(block.row_ids, _TIMES_SEED, HIDE_TIMES_ONE_IN ** sum(times))[:, None]
    is_hidden = draws // (HIDE_TIMES_ONE_IN ** (np.cumsum(times) - times)).astype(np.int32) % HIDE_TIMES_ONE_IN == 0
    return block._replace(singles=tf.where(is_hidden & times, tf.range(schema.single_fields), block.singles))


def hide_new_keys(block: Block, schema: Schema) -> Block:
    """Hide most of the ids that the live model would not have known when the row was shown, as a counter tells.

    Training has a row for each of the day's new items, and serving has none for tomorrow's. A model that leant on
    those rows would not learn to use the counters, which are all that it will have.
    """
    ages = _ages_of_fields(schema)
    if not ages:
        return block
    # Between runs, a refreshed snapshot comes to know keys for up to a period before the model does.
    head_start = (1 if schema.hourly else 24) * bool(schema.features.refresh)
    drawn = tf.cast(_draw(block.row_ids, _NOVELTY_SEED, 10_000)[:, None], tf.float32)
    age = tf.gather(block.numbers, [ages.get(field, 0) for field in range(schema.single_fields)], axis=1)
    is_new = (tf.math.is_nan(age) | (age < head_start * (drawn // 100) / 100)) & (drawn % 100 < HIDDEN_PERCENT_OF_NEW)
    # Where there is no history yet, the ids are all that there is to learn from.
    is_known = (age >= 0) & (block.weights[:, None] > 0)  # Padding has no weight.
    applies = tf.reduce_any(is_known, 0) & [field in ages for field in range(schema.single_fields)]
    return block._replace(singles=tf.where(is_new & applies, tf.range(schema.single_fields), block.singles))


def _ages_of_fields(schema: Schema) -> dict[int, int]:
    """Map each field that has a counter of its own, reaching back a day or more, to the position of its keys' age."""
    reaches = {counter: max(map(length_of, counter.windows)) for counter in schema.counters if len(counter.by) == 1}
    return {
        schema.field_of[counter.by[0]]: schema.number_starts[counter.name]
        for counter in sorted(reaches, key=reaches.__getitem__)
        if counter.by[0] in schema.field_of and reaches[counter].days
    }


def _draw(row_ids: tf.Tensor, seed: int, choices: int) -> tf.Tensor:
    """Draw a number below `choices` for each row, with SplitMix64 (Steele, Lea and Flood, 2014)."""
    bits = tf.cast(row_ids, tf.uint64) + np.uint64(seed * _GOLDEN % 2**64)
    for shift, factor in _MIXERS:
        bits = tf.bitwise.bitwise_xor(bits, tf.bitwise.right_shift(bits, np.uint64(shift))) * np.uint64(factor)
    high = np.uint64(32)
    return tf.cast(tf.bitwise.right_shift(tf.bitwise.right_shift(bits, high) * np.uint64(choices), high), tf.int32)
