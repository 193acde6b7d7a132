"""Random changes to training rows, never to a holdout. Each draw is a hash of the row's id, so it is repeatable."""

import tensorflow as tf

from freshrank_models.inputs.block import Block

HIDE_ONE_IN = 100
_THINNING_SEED, _HIDING_SEED = 0x5EED1, 0x5EED2


def thin_negatives(block: Block, share: float) -> Block:
    """Keep this share of the rows that have no positive label, and scale their weights up to make up for the rest.

    Unlike an offset on the logit, that keeps every label calibrated, and leaves nothing for serving to correct.
    """
    if share == 1:
        return block
    negative = tf.reduce_max(block.labels, 1) == 0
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


def _draw(row_ids: tf.Tensor, seed: int, choices: int) -> tf.Tensor:
    hashes = tf.bitcast(tf.fingerprint(tf.stack([row_ids, tf.ones_like(row_ids) * seed], 1)), tf.int64)
    return tf.ensure_shape(tf.cast(hashes % choices, tf.int32), [None])
