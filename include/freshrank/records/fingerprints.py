"""Tells events apart. A row's fingerprint is a hash that its copies share, and each shard keeps those of its rows."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from freshrank.logs.faults import Mask, mask, whole
from freshrank.logs.ids import ENCODED, as_ids
from freshrank.records.row_hashes import Hashes, mixed, row_hashes
from freshrank.records.schema import GROUP, REQUEST, UNKNOWN_LABEL, Schema, label_column
from freshrank.spec import Spec
from freshrank.spec.names import ITEM_NAMES, USER_NAMES, is_named

# The hash. Without `logs.id`, its upper half is shared by the rows of the same ids within the same hour.
FINGERPRINT = "__fingerprint"
# Whether it was made of the event's id, or of its user and item. Otherwise it was made of all the row's features.
IS_NAMED = "__is_named"
# A hash of what else two copies would share: the user and the item if there is `logs.id`, and otherwise all features.
SUBJECT = "__subject"
MAIN_LABEL = "__main_label"
# Of two copies, that with more of this stays: a true label counts for more than a false one, and that than a null.
OUTCOME = "__outcome"
# The hash of the whole row, whose sums name revisions.
CONTENT = "__content"
# What tells apart the rows that are expanded from one request.
LISTED = ("item", "position")
STORED = pa.schema({FINGERPRINT: pa.int64(), SUBJECT: pa.uint32(), MAIN_LABEL: pa.int8()})
HOUR_MICROS = 3_600_000_000
_UPPER = np.uint64(0xFFFFFFFF << 32)


def fingerprints(
    spec: Spec, logged: pa.Table, values: pa.Table, times: NDArray[np.int64], features: Hashes
) -> dict[str, pa.Array]:
    """Given some rows' `logs.id` and LISTED columns as they were logged, their values and their features' hashes."""
    inputs, none = Schema.of(spec).inputs, np.zeros(len(times), np.int64)
    ids = [*spec.features.categorical, *spec.features.keys_only]

    def named(patterns: list[str]) -> list[pa.ChunkedArray]:
        return [values[inputs[name]] for name in ids if is_named(patterns, name)]

    users = [values[name] for name in (GROUP, REQUEST) if name in values.column_names] or named(USER_NAMES)
    items = [logged[name] for name in LISTED] if spec.logs.expand else named(ITEM_NAMES)
    alike = mixed(features ^ _hashed(items[:1], none)[0] if spec.logs.expand else features)
    if spec.logs.id:
        hashes, has_ids = _hashed([logged[spec.logs.id], *(items if spec.logs.expand else [])], none)
        subject = _hashed([*users, *(items or (values[inputs[name]] for name in ids))], none)[0]
    else:
        subject = alike
        hashes, has_ids = _hashed([*users, *items], none) if users and items else (subject, none > 0)
        hashes = _with_time(hashes, times) if has_ids.any() else hashes
    if not has_ids.all():
        hashes = np.where(has_ids, hashes, _with_time(alike, times))
    labels = [values[label_column(name)].to_numpy() for name in spec.labels]
    outcome = np.sum([(own + 1) % (UNKNOWN_LABEL + 1) for own in labels], 0, np.int16)
    columns = hashes.view(np.int64), has_ids, subject.astype(np.uint32), labels[0], outcome
    return dict(zip((FINGERPRINT, IS_NAMED, SUBJECT, MAIN_LABEL, OUTCOME), map(pa.array, columns), strict=True))


def _hashed(columns: Iterable[pa.ChunkedArray], none: NDArray[np.int64]) -> tuple[Hashes, Mask]:
    """Hash ids by their text, which is the same in every format. Also return the rows that lack none of them."""
    ids = (as_ids(whole(column))[0] for column in columns)
    texts = [own if own.type == ENCODED else own.cast(pa.string()) for own in ids]
    given = np.all([none == 0, *(mask(pc.not_equal(own, "")) for own in texts)], 0)
    return mixed(row_hashes(pa.table(texts, [""] * len(texts)), none)), given


def _with_time(hashes: Hashes, times: NDArray[np.int64]) -> Hashes:
    hourly = mixed(hashes ^ mixed(times // HOUR_MICROS))
    return hourly ^ (mixed(mixed(hashes) ^ mixed(times)) & ~_UPPER)
