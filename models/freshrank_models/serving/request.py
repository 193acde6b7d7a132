"""A request's values while they are encoded. Each input has N rows, or one that all N share."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from freshrank.features.keys import CROSS_MULTIPLIER, salt
from freshrank.logs.times import local_times
from freshrank.logs.values import WHOLE_FLOAT, WITH_EXPONENT
from freshrank_client.values import EXACT

DAY, QUARTER_HOUR, YEAR_2100 = 86_400, 900, 4_102_444_800


class Items(NamedTuple):
    """A sequence's items."""

    keys: tf.Tensor  # [rows, length], newest first, and NOBODY in the unfilled places
    lengths: tf.Tensor  # [rows]


class Lists(NamedTuple):
    """A list feature's items, as rows of the embedding table."""

    items: tf.Tensor
    starts: tf.Tensor  # [rows], where each row's are among them
    lengths: tf.Tensor  # [rows]

    def unless(self, is_blank: tf.Tensor, others: "Lists") -> "Lists":
        starts = tf.where(is_blank, others.starts + tf.size(self.items), self.starts)
        return Lists(tf.concat([self.items, others.items], 0), starts, tf.where(is_blank, others.lengths, self.lengths))


@dataclass
class RawRequest:
    count: tf.Tensor  # N
    columns: dict[str, tf.Tensor]  # and each counter's numbers
    sequences: dict[str, Items] = field(default_factory=dict)
    # What joined tables have given, already encoded.
    embedding_rows: dict[str, tf.Tensor] = field(default_factory=dict)
    lists: dict[str, Lists] = field(default_factory=dict)
    _keys: dict[str, tf.Tensor] = field(default_factory=dict)

    def join_values(self, column: str, values: tf.Tensor) -> None:
        """Take a joined table's values, except where the caller has sent one."""
        if (sent := self.columns.get(column)) is not None:
            values = tf.where(tf.equal(sent, "") if sent.dtype == tf.string else tf.math.is_nan(sent), values, sent)
        self.columns[column] = values

    def join_ids(self, column: str, keys: tf.Tensor, embedding_rows: tf.Tensor) -> None:
        """Take a joined table's ids, except where the caller has sent one."""
        if column in self.columns:
            self._keys[column] = tf.where(tf.equal(self.columns[column], ""), keys, *self.keys([column]))
        else:
            self._keys[column], self.embedding_rows[column] = keys, embedding_rows

    def keys(self, columns: Sequence[str]) -> list[tf.Tensor]:
        """Return the keys of these columns of ids. Those that are new are hashed together, which takes fewer ops."""
        if new := [column for column in dict.fromkeys(columns) if column not in self._keys]:
            sizes = tf.concat(tf.shape_n(texts := [self.columns[column] for column in new]), 0)
            salts = tf.repeat(tf.constant([salt(column) for column in new], tf.int64), sizes)
            hashed = tf.split(text_keys(tf.concat(texts, 0), salts), sizes, num=len(new))
            self._keys |= dict(zip(new, hashed, strict=True))
        return [self._keys[column] for column in columns]

    def crossed(self, columns: Sequence[str]) -> tf.Tensor:
        """Return one key for each row's ids in these columns. With an id missing, it is one that nothing is under."""
        mixed, *others = (tf.bitcast(keys, tf.uint64) for keys in self.keys(columns))
        for part in others:
            mixed = mixed * tf.constant(np.uint64(CROSS_MULTIPLIER)) + part
        return tf.bitwise.bitwise_xor(tf.bitcast(mixed, tf.int64), tf.constant(salt(*columns), tf.int64))

    def side_by_side(self, columns: Sequence[tf.Tensor]) -> tf.Tensor:
        """Return columns of single values as [N, columns]."""
        sizes = tf.concat(tf.shape_n(columns), 0)
        places = tf.cumsum(sizes, exclusive=True) + tf.minimum(tf.range(self.count)[:, None], sizes - 1)
        return tf.ensure_shape(tf.gather(tf.concat(columns, 0), places), [None, len(columns)])

    def for_each_row(self, values: tf.Tensor) -> tf.Tensor:
        return tf.broadcast_to(values, [self.count, *values.shape[1:]])


def at_most(size: tf.Tensor, most: int, what: str) -> Any:
    """Return a context whose ops run only within the limit, so that one request cannot take a server's memory."""
    rule = f"A request may have {most:,} {what}. Send the rows in parts. This one has"
    return tf.control_dependencies([tf.raw_ops.Assert(condition=size <= most, data=[rule, size])])


def text_keys(texts: tf.Tensor, salts: tf.Tensor) -> tf.Tensor:
    return tf.bitwise.bitwise_xor(tf.bitcast(tf.fingerprint(_as_ids(texts)), tf.int64), salts)


def ranges(starts: tf.Tensor, stops: tf.Tensor) -> tf.Tensor:
    """Return the numbers from each start up to its stop, one range after the other."""
    return tf.raw_ops.RaggedRange(starts=starts, limits=stops, deltas=1).rt_dense_values


def padded_items(keys: tf.Tensor, rows: tf.Tensor, places: tf.Tensor, count: tf.Tensor, length: int) -> Items:
    """Put each key in its row and place. The other places get zero, which is NOBODY."""
    placed = tf.math.unsorted_segment_sum(keys, rows * length + places, count * length)
    return Items(tf.reshape(placed, [-1, length]), tf.math.unsorted_segment_sum(tf.ones_like(rows), rows, count))


def _as_ids(texts: tf.Tensor) -> tf.Tensor:
    """Write 42.0 and 4.2E1 as 42. Few ids are like that, so one pattern finds them and the rest is done on those."""
    where = tf.where(tf.strings.regex_full_match(texts, f"{WHOLE_FLOAT}|{WITH_EXPONENT}"))
    numeric = tf.gather_nd(texts, where)
    numbers = tf.strings.to_number(numeric, tf.float64)
    exact = tf.equal(numbers, tf.floor(numbers)) & (tf.abs(numbers) <= EXACT[64])
    digits = tf.strings.as_string(tf.cast(tf.where(exact, numbers, tf.zeros_like(numbers)), tf.int64))
    raised = exact & tf.strings.regex_full_match(numeric, WITH_EXPONENT)
    plain = tf.where(raised, digits, tf.strings.regex_replace(numeric, WHOLE_FLOAT, r"\1"))
    return tf.tensor_scatter_nd_update(texts, where, plain)


def local_seconds(texts: tf.Tensor, zone: str) -> tf.Tensor:
    """Read epochs in seconds to nanoseconds, as logs are read. An empty text is the server's own time."""
    is_empty = tf.equal(texts, "")
    epochs = tf.where(is_empty, tf.timestamp(), tf.strings.to_number(tf.where(is_empty, "0", texts), tf.float64))
    unit = tf.reduce_sum(tf.cast(epochs[:, None] >= np.array([1e11, 1e14, 1e17]), tf.int32), 1)
    seconds = tf.cast(tf.floor(epochs / tf.gather(np.array([1, 1e3, 1e6, 1e9]), unit)), tf.int64)
    changes, offsets = _changes(zone)
    return seconds + tf.gather(offsets, tf.raw_ops.UpperBound(sorted_inputs=changes[None], values=seconds[None])[0])


def _changes(zone: str) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return when the zone's offset changes, and the offsets before, between and after: constants of the graph."""

    def offsets(seconds: NDArray[np.int64]) -> NDArray[np.int64]:
        return local_times(seconds * 1_000_000, zone) // 1_000_000 - seconds

    days = np.arange(0, YEAR_2100, DAY)
    changing = days[:-1][np.diff(offsets(days)) != 0]
    quarters = np.unique(np.append(0, changing[:, None] + np.arange(0, DAY + 1, QUARTER_HOUR)))
    at_quarters = offsets(quarters)
    starts = np.append(True, np.diff(at_quarters) != 0)
    return quarters[starts], np.append(at_quarters[0], at_quarters[starts])
