"""Tells whether the records that an older reader made of a day are the ones that this reader makes."""

import gzip
from collections.abc import Collection, Iterator

import numpy as np

from freshrank.features.kinds import Cross
from freshrank.records.key_counts import KeyCounts
from freshrank.records.manifest import Manifest, Moments
from freshrank.records.row_hashes import mixed
from freshrank.storage.location import Location


def are_alike(old: tuple[Manifest, Location], new: tuple[Manifest, Location], ignored: Collection[str]) -> bool:
    """Compare two revisions, each with its folder. The `ignored` columns are joined ones, which a day keeps."""
    if (old[0].kept, old[0].filtered) != (new[0].kept, new[0].filtered):
        return False
    schema = new[0].columns
    fields = [
        schema.field_of[feature.name]
        for feature in (*schema.singles, *schema.lists)
        if not set(feature.columns if isinstance(feature, Cross) else [feature.name]).intersection(ignored)
    ]
    numbers = np.repeat([f.name not in ignored for f in schema.dense], [f.width for f in schema.dense]).astype(np.bool_)
    try:
        (new_sums, new_floats), (old_sums, old_floats) = (_summary(*side, fields, numbers) for side in (new, old))
    except (OSError, ValueError, EOFError):  # Damaged records are made anew.
        return False
    return new_sums == old_sums and np.allclose(new_floats, old_floats, rtol=1e-6, atol=1e-9)


def _summary(
    manifest: Manifest, folder: Location, fields: list[int], numbers: np.typing.NDArray[np.bool_]
) -> tuple[list[int], list[float]]:
    """Sum up everything that the records hold, in a way that does not depend on the order of their rows."""
    if not (shards := [shard for part in manifest.slices for shard in part.shards]):
        return [], []
    keys, groups = np.zeros(manifest.columns.fields, np.uint64), np.zeros(1, np.uint64)
    weight, segments = 0.0, set[int]()
    for shard in shards:
        counts = KeyCounts.read(folder / shard.key_counts.name)
        np.add.at(keys, counts.fields, mixed(counts.keys) * counts.counts.astype(np.uint64))
        for record in examples(gzip.decompress((folder / shard.records.name).read_bytes())):
            groups += mixed(np.frombuffer(record.get("groups", b""), np.int64)).sum(keepdims=True)
            weights = np.frombuffer(record["weights"], np.float32)
            count = int.from_bytes(record["shape"][:4], "little") if "shape" in record else len(weights)
            weight += count * float(weights.mean(dtype=np.float64))
            segment_keys = record.get("segments") or record.get("segment_keys") or b""
            segments |= set(np.frombuffer(segment_keys, np.int64).tolist())
    moments, positives = Moments.merge(shard.moments for shard in shards), np.sum([s.positives for s in shards], 0)
    exact = [*keys[fields].tolist(), *groups.tolist(), *sorted(segments), *positives.tolist()]
    return exact, [weight, *np.array([moments.count, moments.total, moments.squares])[:, numbers].ravel().tolist()]


def examples(content: bytes) -> Iterator[dict[str, memoryview]]:
    """Parse an inflated file of such entries."""
    rest = memoryview(content)
    while rest:
        length = int.from_bytes(rest[:8], "little")
        ((features,), rest) = _contents(rest[12 : 12 + length]), rest[16 + length :]
        entries = map(_contents, _contents(features))
        yield {str(name, "utf-8"): next(_contents(next(_contents(value)))) for name, value in entries}


def _contents(message: memoryview) -> Iterator[memoryview]:
    """Yield the content of each field of a message."""
    while message:
        end = next(at for at in range(1, 11) if message[at] < 0x80) + 1
        length = sum((byte & 0x7F) << 7 * at for at, byte in enumerate(message[1:end]))
        yield message[end : end + length]
        message = message[end + length :]
