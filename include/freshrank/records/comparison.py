"""Tells whether the records that an older reader made of a day are the ones that this reader makes."""

import gzip
from collections.abc import Collection

import numpy as np

from freshrank.features.crosses import Cross
from freshrank.records.key_counts import KeyCounts
from freshrank.records.manifest import Manifest, Moments, Shard
from freshrank.records.packing import examples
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
        (our_sums, our_floats), (their_sums, their_floats) = (_summary(*each, fields, numbers) for each in (new, old))
    except (OSError, ValueError, EOFError):  # Damaged records are made anew.
        return False
    return our_sums == their_sums and np.allclose(our_floats, their_floats, rtol=1e-6, atol=1e-9)


def _summary(
    manifest: Manifest, folder: Location, fields: list[int], numbers: np.typing.NDArray[np.bool_]
) -> tuple[list[int], list[float]]:
    """Sum up everything that the records hold, in a way that does not depend on the order of their rows."""
    shards: list[Shard] = [shard for part in manifest.slices for shard in part.shards]
    if not shards:
        return [], []
    keys, groups, weight, segments = (
        np.zeros(manifest.columns.fields, np.uint64),
        np.zeros(1, np.uint64),
        0.0,
        set[int](),
    )
    for shard in shards:
        counts = KeyCounts.read(folder / shard.key_counts.name)
        np.add.at(keys, counts.fields, mixed(counts.keys) * counts.counts.astype(np.uint64))
        for record in examples(gzip.decompress((folder / shard.records.name).read_bytes())):
            groups += mixed(np.frombuffer(record.get("groups", b""), np.int64)).sum(keepdims=True)
            weights = np.frombuffer(record["weights"], np.float32)
            count = int.from_bytes(record["shape"][:4], "little") if "shape" in record else len(weights)
            weight += count * float(weights.mean(dtype=np.float64))
            segments |= set(
                np.frombuffer(record.get("segments") or record.get("segment_keys") or b"", np.int64).tolist()
            )
    moments, positives = Moments.merge(shard.moments for shard in shards), np.sum([s.positives for s in shards], 0)
    sums = np.array([moments.count, moments.total, moments.squares])[:, numbers]
    return [*keys[fields].tolist(), *groups.tolist(), *sorted(segments), *positives.tolist()], [
        weight,
        *sums.ravel().tolist(),
    ]
