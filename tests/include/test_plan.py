from datetime import timedelta

import pytest

from freshrank.errors import RefusedError
from freshrank.plan import Rival, batch_size_for, make_plan
from freshrank.records.manifest import File, Manifest, Shard, Slice
from freshrank.records.moments import Moments
from freshrank.records.schema import Schema
from tests.builders import DAY, make_spec

FILE = File(name="f", size=0, crc32=0)


def days(count, slices, rows, positives, revision="r"):
    moments = Moments(count=[], total=[], squares=[])
    shard = Shard(records=FILE, key_counts=FILE, sample=FILE, rows=rows, positives=[positives], moments=moments)
    return [
        Manifest(
            day=day,
            revision=revision,
            columns=Schema.of(make_spec()),
            rejected={"bad": 1},
            slices=[Slice(day=day, index=at, revision=revision, shards=[shard]) for at in range(slices)],
        )
        for day in (DAY - timedelta(days=back) for back in reversed(range(count)))
    ]


@pytest.mark.parametrize(
    ("manifests", "holdout", "held_out"),
    [
        pytest.param(days(3, 20, 5000, 500), {}, 10_000, id="a tenth of a large day"),
        pytest.param(days(3, 20, 5000, 500), {"fraction": 0.25}, 25_000, id="the share asked for"),
        pytest.param(days(30, 1, 400, 200), {}, 1200, id="over earlier days for min_rows"),
        pytest.param(days(30, 1, 1000, 10), {"min_positives": 70}, 7000, id="further for min_positives"),
        pytest.param(days(7, 1, 1000, 1), {}, 3000, id="never most of the data"),
    ],
)
def test_the_holdout_is_the_newest_slices_and_the_rest_is_learnt(manifests, holdout, held_out):
    plan = make_plan(make_spec(holdout=holdout), manifests, None, set())
    assert plan.holdout_rows == held_out
    assert [*plan.train, *plan.holdout] == [part for manifest in manifests for part in manifest.slices]
    assert plan.rows_read == plan.train_rows + plan.holdout_rows + plan.rows_rejected["bad"]


def test_the_holdout_stops_short_of_what_the_rival_has_learnt():
    manifests = days(30, 1, 400, 200)
    plan = make_plan(make_spec(), manifests, Rival(version=1, run="r"), {m.slices[0].id for m in manifests[:-2]})
    assert plan.holdout_rows == 800


def test_one_slice_cannot_be_both_learnt_and_held_out():
    with pytest.raises(RefusedError, match=r"400 rows .* too few"):
        make_plan(make_spec(), days(1, 1, 400, 200), None, set())


def test_batch_size_follows_the_rows_unless_the_spec_sets_it():
    assert [batch_size_for(rows) for rows in (1, 500, 95_000, 10**6, 10**10)] == [32, 32, 256, 2048, 4096]
    assert make_plan(make_spec(train={"batch_size": 7}), days(9, 1, 900, 90), None, set()).batch_size == 7


def test_a_run_is_named_by_its_work_and_not_by_its_schedule_or_where_the_logs_lie():
    def name(revision="r", rival=None, **sections):
        return make_plan(make_spec(**sections), days(9, 1, 900, 90, revision), rival, set()).run_name

    assert name() == name(schedule={"cron": "0 5 * * *"}) == name(logs={"path": "/moved/{day}"})
    others = [name("r2"), name(rival=Rival(version=1, run="r")), name(gate={"min_auc": 0.7}), name(model={})]
    assert len({name(), *others}) == 5
