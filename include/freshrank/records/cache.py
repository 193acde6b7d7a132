"""TensorFlow reads neither HDFS nor S3, so shards there are downloaded ahead of it, and dropped once they are read."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from freshrank.records.key_counts import KeyCounts, merge_counts
from freshrank.records.manifest import Records, Slice, joined, sample_of
from freshrank.storage.scratch import scratch
from freshrank.storage.transfers import TRANSFERS_AT_ONCE


@contextmanager
def fetched(records: Records, slices: Sequence[Slice]) -> Iterator[Records]:
    """Yield local records in which TensorFlow can read these slices."""
    files = [(part, shard.records, part.path(records, shard.records)) for part in slices for shard in part.shards]
    if all(isinstance(path, Path) for _, _, path in files):
        yield records
        return

    def fetch(number: int) -> None:
        part, file, source = files[number]
        copy = cache / part.day / part.revision / file.name
        copy.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(source, Path):
            copy.symlink_to(source)
        else:
            part.download(records, file, copy)

    with scratch() as cache:
        with ThreadPoolExecutor(TRANSFERS_AT_ONCE) as pool:
            list(pool.map(fetch, range(len(files))))
        yield cache


def streamed(records: Records, slices: Sequence[Slice], cache_bytes: int) -> Iterator[tuple[Records, list[Slice]]]:
    """Yield the slices in groups, each with its local folder. The next group is fetched while one is read."""
    stretches = list(_stretches(slices, cache_bytes // 2))
    held = [ExitStack() for _ in stretches]

    def fetch(number: int) -> Records | None:
        return held[number].enter_context(fetched(records, stretches[number])) if number < len(held) else None

    with ExitStack() as everything:
        for stack in held:
            everything.push(stack)
        ahead = everything.enter_context(ThreadPoolExecutor(1))
        number, upcoming = 0, ahead.submit(fetch, 0)
        while folder := upcoming.result():
            upcoming = ahead.submit(fetch, number + 1)
            yield folder, stretches[number]
            held[number].close()
            number += 1


def key_counts(records: Records, slices: Sequence[Slice]) -> Iterator[KeyCounts]:
    """Yield the key counts of each shard in order, reading a few files at a time."""
    files = [(part, shard.key_counts) for part in slices for shard in part.shards]
    for start in range(0, len(files), TRANSFERS_AT_ONCE):
        with ThreadPoolExecutor(TRANSFERS_AT_ONCE) as pool:
            paths = [part.path(records, file) for part, file in files[start : start + TRANSFERS_AT_ONCE]]
            counts = list(pool.map(KeyCounts.read, paths))
        yield from counts


def sampled_counts(records: Records, slices: Sequence[Slice]) -> KeyCounts:
    return merge_counts(key_counts(records, sample_of(slices)))


def _stretches(slices: Sequence[Slice], most_bytes: int) -> Iterator[list[Slice]]:
    shards, size = list[Slice](), 0
    for part in slices:
        for shard in part.shards:
            if shards and size + shard.records.size > most_bytes:
                yield joined(shards)
                shards, size = [], 0
            shards.append(part.only(shard))
            size += shard.records.size
    if shards:
        yield joined(shards)
