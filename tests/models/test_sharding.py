"""A table that several workers share. One worker, which exchanges nothing, is the reference."""

from dataclasses import astuple
from itertools import chain

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from freshrank.evaluation.scored import Scored
from freshrank.records.key_counts import KeyCounts
from freshrank.records.manifest import Slice
from freshrank.records.schema import GROUP, IDENTITY_BITS, ROW_ID, Schema
from freshrank.records.shards import write_shard
from freshrank.spec import KeyTable
from freshrank_models.distributed.workers import LostWorkerError
from freshrank_models.embedding.sharding import admit, by_owner
from freshrank_models.scorer import Scorer
from freshrank_models.training import checkpoint
from tests.builders import DAY, Student, make_spec, shop_rows, with_history, write_slice
from tests.threaded_workers import together

FEATURES = make_spec().features.model_dump() | {"sequences": {"read": {"of": "item", "length": 3}}}
SPEC = make_spec(features=FEATURES, table={"max_rows": 200})
SCHEMA = Schema.of(SPEC)


def collected(student):
    """Return the folder of the whole checkpoint, on the first worker."""
    whole, workers = student.folder / "whole", student.trainer.workers
    whole.mkdir()
    checkpoint.save(student.trainer, whole)
    checkpoint.collect_table(student.table, whole, workers)
    return whole


def assert_same_table(ours, theirs, tolerance=0):
    np.testing.assert_array_equal(np.load(ours / "keys.npy"), np.load(theirs / "keys.npy"))
    for name in ("table.npy", "accumulators.npy"):
        np.testing.assert_allclose(np.load(ours / name), np.load(theirs / name), rtol=tolerance, atol=tolerance)
    np.testing.assert_equal(*(astuple(checkpoint.load_counts(folder)) for folder in (ours, theirs)))


@settings(max_examples=25, deadline=None)
@given(
    st.dictionaries(st.integers(-(2**63), 2**63 - 1), st.tuples(st.integers(1, 4), st.sampled_from([0, 7, 300]))),
    st.integers(1, 6),
    st.integers(2, 4),
)
def test_workers_admit_the_keys_that_sorting_all_of_them_would(entries, most, size):
    keys = np.array(sorted(entries), np.int64)
    counts, ages = np.array([entries[key] for key in keys.tolist()], np.int64).reshape(-1, 2).T
    everything = KeyCounts(keys, np.zeros(len(keys), np.int32), counts, (1000 - ages).astype(np.int32))
    ages = ages - ages.min(initial=300)
    worth = {key: n / 2 ** (age / 7) for key, n, age in zip(keys, counts, ages, strict=True) if n > 1 and age < 180}

    def own(workers):
        share = everything.only(by_owner(keys, size)[workers.rank])
        return admit(1, share, KeyTable(max_rows=most), workers)[0].keys

    # Counts that are a power of two apart tie exactly, as in logarithms.
    best = sorted(worth, key=lambda key: (-round(np.log2(worth[key]), 9), key))[:most]
    assert np.concatenate(together(size, own)).tolist() == sorted(best)


@pytest.mark.parametrize(("size", "compiled"), [(3, False), (2, True)])
@pytest.mark.slow
def test_steps_of_several_workers_are_steps_of_one_on_all_their_rows(tmp_path, monkeypatch, size, compiled):
    monkeypatch.setattr("freshrank_models.embedding.sharding.CHUNK_ROWS", 50)
    rows, batch = with_history(shop_rows(20 * size * 32)), size * 32
    # A slice has one step's rows, in a shard for each worker. The last leaves all workers but one without any.
    shards = [rows.slice(start, 32) for start in range(0, len(rows), 32)]
    slices = [write_slice(tmp_path, SCHEMA, shards[at * size :][:size], index=at) for at in range(20)]
    slices.append(write_slice(tmp_path, SCHEMA, [with_history(shop_rows(1, seed=1))], index=20))
    monkeypatch.setattr("freshrank_models.training.passes.Pass.batch_size", lambda own, _, n: n // len(own.assignments))
    alone = Student(tmp_path, slices, SPEC)
    expected = alone.learn(batch)

    def train(workers):
        student = Student(tmp_path, slices, SPEC, compiled=compiled, workers=workers)
        return student.learn(batch), collected(student), len(student.table.key_map.keys)

    done, folders, keys = zip(*together(size, train), strict=True)
    assert {(each.rows, each.steps) for each in done} == {(len(rows) + 1, 21)}
    assert done[0].loss == pytest.approx(expected.loss, rel=1e-5)
    assert max(keys) < 1.3 * 200 / size
    assert_same_table(folders[0], alone.saved(), 1e-4)
    for folder in folders:
        np.testing.assert_equal(*(dict(np.load(each / "dense.npz")) for each in (folder, folders[0])))
    for ours, theirs in zip(*(np.load(f / "dense.npz").values() for f in (folders[0], alone.folder)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.parametrize("sizes", [[500], [2000, 7, 1, 900, 92]])
def test_workers_end_alike_however_uneven_the_shards(tmp_path, sizes):
    slices = [write_slice(tmp_path, SCHEMA, [with_history(shop_rows(size, size)) for size in sizes])]

    def train(workers):
        student = Student(tmp_path, slices, SPEC, workers=workers)
        return student.learn(64).rows, dict(np.load(student.saved() / "dense.npz"))

    first, second = together(2, train)
    assert first[0] == sum(sizes)
    np.testing.assert_equal(first, second)


def test_a_checkpoint_is_inherited_and_resumed_by_any_number_of_workers(tmp_path):
    parent = Student(tmp_path, [write_slice(tmp_path, SCHEMA, [with_history(shop_rows(300))])], SPEC)
    parent.learn(32)
    inherited, slices = (
        parent.saved(),
        [write_slice(tmp_path, SCHEMA, [with_history(shop_rows(300, seed=1))] * 2, index=1)],
    )
    parent.saved = lambda: inherited
    warm = together(3, lambda workers: collected(Student(tmp_path, slices, SPEC, parent, workers=workers)))[0]
    assert_same_table(warm, Student(tmp_path, slices, SPEC, parent).saved())

    def resume(workers):
        _, whole = checkpoint.resume(warm, workers=workers)
        share = checkpoint.take_share(whole, tmp_path / f"share{workers.rank}", workers)
        checkpoint.collect_table(share, tmp_path / "again", workers)

    together(5, resume)
    assert_same_table(tmp_path / "again", warm)


@pytest.mark.parametrize("compiled", [False, True])
def test_workers_learn_a_model_of_numbers_alone(tmp_path, compiled):
    spec = make_spec(features={"numeric": ["price"]})
    slices = [write_slice(tmp_path, Schema.of(spec), [with_history(shop_rows(99)), with_history(shop_rows(50))])]
    assert together(
        2, lambda workers: Student(tmp_path, slices, spec, compiled=compiled, workers=workers).learn(32).rows
    ) == [149, 149]


def test_workers_that_fail_on_different_threads_do_not_wait_for_each_other(tmp_path, monkeypatch):
    monkeypatch.setattr("freshrank.records.shards.TRANSFERS_AT_ONCE", 1)
    monkeypatch.setattr("freshrank_models.training.passes.FIRST_PASS_SAMPLES", 1)
    (part,) = slices = [write_slice(tmp_path, SCHEMA, [with_history(shop_rows(64, seed)) for seed in range(6)])]

    def train(workers):
        student = Student(tmp_path, slices, SPEC, workers=workers)
        # The first worker misses key counts of the second pass, and the other a shard of the first.
        part.path(tmp_path, part.shards[1].records if workers.rank else part.shards[4].key_counts).unlink()
        with pytest.raises(Exception, match=r".") as raised:
            student.learn(32)
        return raised.value

    lost, cause = together(2, train)
    assert isinstance(lost, LostWorkerError)
    assert "0-1.tfrecord.gz" in str(cause)


def test_one_worker_gets_all_the_scores_of_a_user(tmp_path):
    tables = [with_history(shop_rows(500, seed)) for seed in range(2)]
    slices = [write_slice(tmp_path, SCHEMA, [rows.append_column(GROUP, rows["user"]) for rows in tables])]
    ranker = Student(tmp_path, slices, SPEC).ranker()
    first, second = together(
        2, lambda workers: Scored.joined(Scorer(ranker, tmp_path).together(slices, workers)).groups
    )
    assert 400 < len(first) == 1000 - len(second) < 600
    assert not set(first) & set(second)


def test_one_worker_gets_all_the_rows_that_a_baseline_would_match_by_one_identity(tmp_path):
    rows = with_history(shop_rows(300))
    alike = rows.append_column(ROW_ID, pa.array((np.arange(300) << IDENTITY_BITS) + 7))
    shard = write_shard(alike, SCHEMA, DAY, tmp_path / DAY / "r1" / "rows")
    slices = [Slice(day=DAY, index=0, revision="r1", shards=[shard])]
    ranker = Student(tmp_path, slices, SPEC).ranker()
    dealt = together(3, lambda workers: Scored.joined(Scorer(ranker, tmp_path).together(slices, workers)))
    assert sorted(len(scored.ids) for scored in dealt) == [0, 0, 300]


def test_workers_score_every_row_once_even_if_one_has_no_shard(tmp_path, monkeypatch):
    monkeypatch.setattr("freshrank_models.scorer.BATCHES_A_MESSAGE", 1)
    slices = [write_slice(tmp_path, SCHEMA, [with_history(shop_rows(9000)), with_history(shop_rows(70, seed=1))])]
    student = Student(tmp_path, slices, SPEC)
    ranker, expected = student.ranker(), student.score(slices)
    found = [*chain(*together(3, lambda workers: list(Scorer(ranker, tmp_path).together(slices, workers))))]
    scores, labels = (np.concatenate([getattr(each, name) for each in found])[:, 0] for name in ("scores", "labels"))
    for label in (False, True):
        wanted = np.sort(expected.scores[expected.labels == label])
        np.testing.assert_allclose(np.sort(scores[labels == label]), wanted, atol=1e-6)
