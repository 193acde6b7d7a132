"""Random changes to training rows, never to a holdout. Each draw is a hash of the row's id, so it is repeatable."""

import numpy as np
import tensorflow as tf

from freshrank.features.time import TimePart
from freshrank.records.schema import Schema
from freshrank.spec.common import length_of
from freshrank_models.inputs.block import Block

HIDE_ONE_IN, HIDE_TIMES_ONE_IN = 100, 4
HIDDEN_PERCENT_OF_NEW = 90
_THINNING_SEED, _HIDING_SEED, _NOVELTY_SEED, _TIMES_SEED = 0x5EED1, 0x5EED2, 0x5EED3, 0x5EED4


def thin_negatives(block: Block, share: float) -> Block:
    """Keep this share of the rows that have no positive label, and scale their weights up to make up for the rest.

    Unlike an offset on the logit, that keeps every label calibrated, and leaves nothing for serving to correct.
    """
    if share == 1:
        return block
    negative = tf.reduce_all(block.labels != 1, 1)
    drawn = _draw(block.row_ids, _THINNING_SEED, 1_000_000) < round(share * 1_000_000)
    return block._replace(weights=tf.where(negative, block.weights / share, block.weights)).only(~negative | drawn)


def hide_some_keys(block: Block) -> Block:
    """Replace a few ids by their field's fallback row. Otherwise a feature with no rare ids would never train it."""
    singles, lists = block.singles.shape[1], block.list_lengths.shape[1]
    hidden = _draw(block.row_ids, _HIDING_SEED, max(HIDE_ONE_IN, 4 * (singles + lists)))[:, None]
    samples = tf.cast(tf.where(hidden[:, 0] < singles), tf.int32)
    fields = tf.gather(hidden, samples[:, 0])
    changed = tf.tensor_scatter_nd_update(block.singles, tf.concat([samples, fields], 1), fields[:, 0])
    block = block._replace(singles=changed)
    if not lists:
        return block
    fallbacks = tf.where(hidden == tf.range(singles, singles + lists), hidden, -1)
    by_item = tf.repeat(tf.reshape(fallbacks, [-1]), tf.reshape(block.list_lengths, [-1]))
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
    applies = tf.reduce_any(age >= 0, 0) & [field in ages for field in range(schema.single_fields)]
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
    hashes = tf.bitcast(tf.fingerprint(tf.stack([row_ids, tf.ones_like(row_ids) * seed], 1)), tf.int64)
    return tf.ensure_shape(tf.cast(hashes % choices, tf.int32), [None])
