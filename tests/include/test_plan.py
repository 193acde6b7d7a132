import pytest

from freshrank.errors import RefusedError
from freshrank.evaluation.gate import Verdict
from freshrank.lifecycle.plan import batch_size_for, batch_size_on
from freshrank.lifecycle.versions import Lineage, PastRun, Version
from freshrank.periods import shifted
from tests.builders import DAY, described_day, make_spec, plan_for


def days(count, slices, rows, positives, revision="r", last=DAY):
    return [described_day(shifted(last, -back), slices, rows, positives, revision) for back in reversed(range(count))]


def past(plan, outcome="promoted"):
    return PastRun(Version(1, plan.day, plan.run_name, outcome, ""), plan, Verdict(checks=[]))


def after_yesterday():
    return Lineage(past(plan_for(make_spec(), days(9, 10, 1000, 100, last=shifted(DAY, -1)), Lineage())))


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
    plan = plan_for(make_spec(holdout=holdout), manifests, Lineage())
    assert plan.holdout_rows == held_out
    assert [*plan.train, *plan.holdout] == [part for manifest in manifests for part in manifest.slices]
    assert plan.rows_read == plan.train_rows + plan.holdout_rows + plan.rows_rejected["bad"]


@pytest.mark.parametrize(("unknown", "positives", "held_out"), [(750, 100, 4000), (0, 990, 5000), (500, 490, 5000)])
def test_rows_without_a_label_count_neither_as_rows_of_the_holdout_nor_as_negatives(unknown, positives, held_out):
    manifests = days(2, 10, 1000, positives)
    for part in manifests[-1].slices:
        part.shards[0] = part.shards[0].model_copy(update={"unknown": [unknown]})
    assert plan_for(make_spec(holdout={"min_positives": 50}), manifests, Lineage()).holdout_rows == held_out


def test_duplicates_are_among_the_rows_that_were_read():
    manifests = [each.model_copy(update={"duplicates": 7}) for each in days(2, 10, 1000, 100)]
    plan = plan_for(make_spec(), manifests, Lineage())
    assert plan.rows_duplicated == 14
    assert plan.rows_read == plan.train_rows + plan.holdout_rows + plan.rows_rejected["bad"] + 14


def test_the_holdout_stops_short_of_what_the_baseline_has_learnt():
    plan = plan_for(make_spec(holdout={"min_rows": 30_000}), days(10, 10, 1000, 100), after_yesterday())
    assert (plan.holdout_rows, plan.train) == (11_000, [])


def test_slices_cut_by_other_time_settings_are_not_taken_for_the_baselines():
    spec = make_spec(logs={"path": "/{day}", "time": "at"}, holdout={"min_rows": 30_000})
    plan = plan_for(spec, days(10, 10, 1000, 100), after_yesterday())
    assert (plan.holdout_rows, plan.parent) == (10_000, None)


def test_a_warm_start_learns_the_last_holdout_and_the_new_day():
    plan = plan_for(make_spec(), days(10, 10, 1000, 100), after_yesterday())
    assert [part.id for part in plan.train] == ["2026-03-09/09", *(f"2026-03-10/{at:02}" for at in range(9))]
    assert plan.start == "Went on from version 1."


@pytest.mark.parametrize(
    ("sections", "options", "reason"),
    [
        ({"features": {"categorical": ["os"]}}, {}, "the features changed since version 1"),
        ({"features": {"categorical": ["item", "user"]}}, {}, None),
        ({"labels": {"click": "dwell > 5"}}, {}, "the labels changed"),
        ({"weight": "dwell"}, {}, "the weight changed"),
        ({"logs": {"path": "/{day}", "joins": [{"path": "a", "key": "item"}]}}, {}, None),
        ({"logs": {"path": "/{day}", "columns": ["user", "item"]}}, {}, "the logs' columns changed"),
        ({"model": {"kind": "dcn"}}, {}, "the model changed"),
        ({}, {"network_code": "edited"}, "the network's code changed"),
        ({}, {"full_retrain": True}, "asked for"),
        ({"train": {"full_every": "1d"}}, {}, "due every 1d"),
        ({"train": {"full_every": "2d", "keep_negatives": 0.5}, "table": {"min_count": 9}}, {}, None),
    ],
)
def test_a_cold_start_is_announced_and_learns_all_of_history(sections, options, reason):
    plan = plan_for(make_spec(**sections), days(10, 10, 1000, 100), after_yesterday(), **options)
    assert (reason or "Went on") in plan.start
    assert (plan.train_rows, plan.baseline.version) == (99_000 if reason else 10_000, 1)


def test_a_refused_full_retrain_is_not_tried_again_at_once():
    spec, lineage = make_spec(train={"full_every": "2d"}), after_yesterday()
    due = plan_for(spec, days(11, 10, 1000, 100, last=shifted(DAY, 1)), lineage)
    following = plan_for(
        spec, days(12, 10, 1000, 100, last=shifted(DAY, 2)), Lineage(lineage.baseline, [past(due, "refused")])
    )
    assert (due.parent, following.parent.version) == (None, 1)


def test_one_slice_cannot_be_both_learnt_and_held_out():
    with pytest.raises(RefusedError, match=r"400 rows .* leave no holdout"):
        plan_for(make_spec(), days(1, 1, 400, 200), Lineage())


@pytest.mark.parametrize(
    ("rows", "train", "workers", "accelerated", "expected"),
    [
        (10**10, {}, 1, False, 4096),
        (10**10, {}, 3, False, 3 * 4096),
        (10**10, {}, 8, True, 8 * 65_536),
        (10**8, {}, 1, True, 32_768),
        (10**8, {"keep_negatives": 0.25}, 1, True, 8192),
        (10**5, {}, 64, True, 256),
        (10**10, {"batch_size": 7}, 8, True, 7),
    ],
)
def test_a_long_run_has_larger_batches_on_more_or_faster_devices(rows, train, workers, accelerated, expected):
    plan = plan_for(make_spec(train=train), days(9, 1, rows // 10, rows // 100), Lineage())
    assert plan.train_rows == pytest.approx(rows, rel=0.2)
    assert batch_size_on(plan, workers, accelerated) == expected


def test_rows_with_many_ids_make_smaller_batches_on_an_accelerator():
    plan = plan_for(make_spec(), days(9, 1, 10**9, 10**8), Lineage())
    (shard,) = plan.train[0].shards
    plan.train[0].shards[0] = shard.model_copy(update={"lookups": 200 * shard.rows})
    assert batch_size_on(plan, 1, accelerated=True) == 16_384


def test_batch_size_follows_the_rows_unless_the_spec_sets_it():
    assert [batch_size_for(rows) for rows in (1, 500, 95_000, 10**6, 10**10)] == [32, 32, 256, 2048, 4096]
    assert plan_for(make_spec(train={"batch_size": 7}), days(9, 1, 900, 90), Lineage()).batch_size == 7


def test_a_run_is_named_by_its_work_and_not_by_its_schedule_or_where_the_logs_lie():
    def name(revision="r", lineage=None, **sections):
        return plan_for(make_spec(**sections), days(10, 10, 1000, 100, revision), lineage or Lineage()).run_name

    assert name() == name(schedule={"cron": "0 5 * * *"}) == name(logs={"path": "/moved/{day}"})
    others = [name("r2"), name(lineage=after_yesterday()), name(gate={"min_auc": 0.7}), name(table={"min_count": 1})]
    assert len({name(), *others}) == 5
