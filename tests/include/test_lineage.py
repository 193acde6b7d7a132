"""Random histories of days, run through the real planner, quarantine and release rule.

What each version has learnt is tracked here from the plans' slices, apart from the coverage under test.
"""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from freshrank.errors import RefusedError
from freshrank.evaluation.gate import Check, Verdict
from freshrank.lifecycle.changes import corrected_days
from freshrank.lifecycle.plan import DatasetVersion
from freshrank.lifecycle.quarantine import Decision, carried_over, in_force, not_yet_made, suspects_of
from freshrank.lifecycle.versions import Lineage, PastRun, Unlearning, Version, release_decision
from freshrank.logs.input_files import history_days
from freshrank.periods import shifted
from freshrank.records.manifest import SLICES_A_CUT
from tests.builders import DAY, described_day, make_spec, plan_for


class Pipeline:
    def __init__(self, history=None, slices=4, rows=500):
        self.spec, self.shape = make_spec(train={"history": history}), (slices, rows, rows // 5)
        self.logs, self.versions, self.runs, self.decisions = {}, [], {}, []
        self.learnt, self.gone_live, self.waiting = {}, [], []
        self.stored, self.rows_of = {}, {}

    def deliver(self, offset, recut=False, other_rows=False):
        day = shifted(DAY, offset)
        revision = self.logs[day].revision + "r" if day in self.logs else "r"
        first = self.logs[day].slices[0].index + recut * SLICES_A_CUT if day in self.logs else 0
        manifest = described_day(day, *self.shape, revision)
        (shard,) = self.logs.get(day, manifest).slices[0].shards
        file = shard.records.model_copy(update={"crc32": shard.records.crc32 + (recut or other_rows)})
        shards = [shard.model_copy(update={"records": file})]
        slices = [part.model_copy(update={"index": first + part.index, "shards": shards}) for part in manifest.slices]
        self.logs[day] = self.stored[day, revision] = manifest.model_copy(update={"slices": slices})

    def unlearning(self, baseline, days):
        revisions = {day: self.logs[day].revision for day in days}
        dataset = DatasetVersion(day=days[-1], settings="", revisions=revisions, sizes={})
        corrected = corrected_days(baseline.plan, self.spec, [dataset], lambda *key: self.stored[key])
        wrong = dict.fromkeys(corrected | (self.excluded().keys() & baseline.plan.coverage.learnt), "corrected")
        while baseline and wrong.keys() & baseline.plan.coverage.learnt:
            parent = baseline.plan.parent
            baseline = parent and PastRun(self.versions[parent.version - 1], *self.runs[parent.run])
        return Unlearning(wrong, baseline if wrong else None)

    def excluded(self):
        return in_force(self.decisions, {day: manifest.revision for day, manifest in self.logs.items()})

    def run(self, offset, failing=None, full=False, release=True, shortfall=0):
        day = shifted(DAY, offset)
        if day not in self.logs:
            self.deliver(offset)
        lineage = Lineage.before(day, self.versions, lambda version: PastRun(version, *self.runs[version.run]))
        self.decisions += not_yet_made(suspects_of(lineage), self.decisions)
        if day in self.excluded():
            return None
        days = history_days(self.spec, day, dict.fromkeys(self.logs, 1))
        manifests, older = [self.logs[other] for other in days], [other for other in self.logs if other < days[0]]
        options = {"quarantined": self.excluded(), "full_retrain": full}
        options |= {"unlearning": self.unlearning(lineage.baseline, days)} if lineage.baseline else {}
        try:
            plan = plan_for(self.spec, manifests, lineage, older, **options)
        except RefusedError:
            return None
        if parent := lineage.baseline:
            # Without its note of the days that are complete, the planner reads every manifest.
            coverage = parent.plan.coverage.model_copy(update={"complete": {}})
            unaided = replace(
                lineage, baseline=replace(parent, plan=parent.plan.model_copy(update={"coverage": coverage}))
            )
            thorough = plan_for(self.spec, manifests, unaided, older, **options)
            assert plan.model_dump(exclude={"coverage": {"complete"}}) == thorough.model_dump(
                exclude={"coverage": {"complete"}}
            )
        if plan.run_name not in self.runs:
            self.check(plan, days)
            check = Check(name=failing or "", outcome="failed" if failing else "passed", detail="")
            self.runs[plan.run_name] = plan, Verdict(checks=[check], shortfall=shortfall)
            self.versions.append(
                Version(len(self.versions) + 1, day, plan.run_name, "refused" if failing else "passed", "")
            )
        if self.runs[plan.run_name][1].passed:
            self.waiting.append(plan)
        if release:
            self.release()
        return plan

    def release(self):
        while self.waiting:
            plan = self.waiting.pop()
            ours = next(version for version in self.versions if version.run == plan.run_name)
            decision = release_decision(ours, plan.baseline, self.versions)
            if decision == "serve":
                assert ours.outcome != "rolled_back"
                standing = (self.versions[earlier.number - 1] for earlier in self.gone_live)
                assert all(ours.day >= earlier.day for earlier in standing if earlier.outcome != "rolled_back")
                self.gone_live.append(ours)
            if decision in ("serve", "archive"):
                self.versions[ours.number - 1] = replace(
                    ours, outcome="promoted" if decision == "serve" else "archived"
                )

    def roll_back(self):
        if promoted := [version for version in self.versions if version.outcome == "promoted"]:
            live = max(promoted, key=lambda version: (version.day, version.number))
            self.versions[live.number - 1] = replace(live, outcome="rolled_back")

    def decide(self, offset, action):
        self.decisions.append(Decision(day=shifted(DAY, offset), action=action, reason="", by="a person"))

    def check(self, plan, read):
        inherited = self.learnt[plan.parent.run] if plan.parent else []
        learnt = self.learnt[plan.run_name] = inherited + [part.id for part in plan.train]
        rows = self.rows_of[plan.run_name] = [*(self.rows_of[plan.parent.run] if plan.parent else ()), *plan.train]
        assert not any(part.day in self.excluded() for part in rows)
        assert all(part.shards == self.logs[part.day].slices[0].shards for part in rows if part.day in read)
        held = {part.id for part in plan.holdout}
        assert len(set(learnt)) == len(learnt)
        assert sorted(learnt) == sorted(f"{day}/{at:02}" for day, ats in plan.coverage.learnt.items() for at in ats)
        for day, manifest in self.logs.items():
            if day not in read and any(name[:10] == day for name in learnt) and manifest.slices[0].index:
                continue  # Learnt, and written again only after it had left history.
            for part in manifest.slices if day <= plan.day else ():
                assert part.id in learnt or part.id in held or day in plan.coverage.skipped, (
                    f"{part.id} was passed over"
                )
        assert not any(part.day in self.excluded() for part in (*plan.train, *plan.holdout))
        assert not held & {*learnt, *(self.learnt[plan.baseline.run] if plan.baseline else ())}
        for names in ([*learnt, *held], [*held, *(self.learnt[plan.baseline.run] if plan.baseline else ())]):
            cuts = {(name[:10], int(name[11:]) // SLICES_A_CUT) for name in names}
            assert len(cuts) == len(dict(cuts)), "two cuts of one day share rows"
        assert all(name[:10] < plan.day for name in inherited)
        assert all(name[:10] <= plan.day for name in (*learnt, *held))
        assert plan.best_baseline is None or self.versions[plan.best_baseline.version - 1].day < plan.baseline.run[:10]
        assert plan.baseline is None or self.versions[plan.baseline.version - 1].outcome == "promoted"


EVENTS = ["next"] * 6 + ["gap", "again", "backfill", "redeliver", "roll back", "exclude", "readmit", "full", "overlap"]


@settings(max_examples=300)
@given(
    st.sampled_from([None, "1d", "3d"]),
    st.sampled_from([(1, 400), (4, 500), (10, 1000)]),
    st.lists(
        st.tuples(
            st.sampled_from(EVENTS),
            st.sampled_from([None] * 4 + ["baseline"] * 2 + ["floor", "holdout"]),
            st.integers(0, 5),
        ),
        min_size=10,
        max_size=30,
    ),
)
def test_no_slice_is_learnt_twice_lost_or_judged_after_being_seen_and_nothing_older_goes_live(history, shape, events):
    pipeline, today = Pipeline(history, *shape), 0
    for event, failing, back in events:
        if event in ("next", "gap", "full", "overlap"):
            today += 3 if event == "gap" else 1
            pipeline.run(today, failing, full=event == "full", release=event != "overlap")
        elif event in ("again", "backfill", "redeliver"):
            offset = today if event == "again" else today - back
            if event == "redeliver":
                pipeline.deliver(offset, recut=back % 2, other_rows=back < 4)
            pipeline.run(offset, failing)
        elif event == "roll back":
            pipeline.roll_back()
        else:
            pipeline.decide(today - back, event)


def quarantined(pipeline):
    return [int(day[-2:]) - 10 for day in pipeline.excluded()]


@pytest.mark.parametrize(
    ("failures", "days"),
    [
        (["baseline"], []),
        (["floor", "baseline"], [1]),
        (["baseline", "baseline"], [1]),
        (["baseline", "baseline", "baseline"], [1]),
        (["baseline"] * 4, [1, 2]),
        (["baseline"] * 6, [1, 2, 0]),
        (["leak"] * 3, []),
        (["labels"], [1]),
        (["calibration", "segments"], [1]),
        (["best_baseline"] * 3, []),
        (["floor"] * 3, []),
        (["holdout"] * 3, []),
    ],
)
def test_a_day_is_quarantined_after_two_refusals_of_which_the_last_lost_to_the_baseline(failures, days):
    pipeline = Pipeline()
    for offset, failing in enumerate([None, *failures, None]):
        pipeline.run(offset, failing)
    assert quarantined(pipeline) == days


@pytest.mark.parametrize("bad", [{1, 2}, {1, 3}, {2, 5}])
def test_two_bad_days_put_no_good_one_in_quarantine(bad):
    pipeline = Pipeline()
    for offset in range(9):
        pipeline.deliver(offset)
        lineage = Lineage.before(shifted(DAY, offset), pipeline.versions, lambda v: PastRun(v, *pipeline.runs[v.run]))
        pipeline.decisions += not_yet_made(suspects_of(lineage), pipeline.decisions)
        is_poisoned = any(day <= offset for day in bad - set(quarantined(pipeline)))
        pipeline.run(offset, "baseline" if is_poisoned else None, shortfall=0.05 * (offset in bad))
    assert set(quarantined(pipeline)) == bad
    assert pipeline.versions[-1].outcome == "promoted"


@pytest.mark.parametrize(("shortfall", "days"), [(0, [0]), (0.05, [0, 2])])
def test_a_run_that_loses_for_what_it_has_had_to_forget_blames_no_day_without_other_evidence(shortfall, days):
    pipeline = Pipeline()
    pipeline.run(0)
    pipeline.run(1)
    pipeline.decide(0, "exclude")
    pipeline.run(2, "baseline", shortfall=shortfall)
    pipeline.run(3, "baseline")
    pipeline.run(4)
    assert quarantined(pipeline) == days


def test_a_correction_that_is_rolled_back_goes_into_quarantine():
    pipeline = Pipeline()
    pipeline.run(0)
    pipeline.run(1)
    pipeline.deliver(1, other_rows=True)
    pipeline.run(2)
    pipeline.roll_back()
    assert shifted(DAY, 1) not in pipeline.run(3).coverage.learnt


@pytest.mark.parametrize("edit", [{"features": {"categorical": ["user"]}}, {"train": {"learning_rate": 0.5}}])
def test_the_refusals_of_a_harmful_edit_count_against_no_day(edit):
    pipeline = Pipeline()
    pipeline.run(0)
    pipeline.spec = make_spec(**edit)
    assert all(pipeline.run(offset, "baseline").parent for offset in range(1, 5))
    assert quarantined(pipeline) == []


@pytest.mark.parametrize("release", [lambda p: p.deliver(1), lambda p: p.decide(1, "readmit")])
def test_what_a_rolled_back_version_first_learnt_is_out_until_delivered_again_or_let_in(release):
    pipeline = Pipeline()
    pipeline.run(0)
    pipeline.run(1)
    pipeline.roll_back()
    assert pipeline.run(1, full=True) is None
    without = pipeline.run(2, "floor")
    assert (without.parent.version, without.coverage.skipped) == (1, {shifted(DAY, 1): "quarantine"})
    release(pipeline)
    assert pipeline.run(3).coverage.learnt[shifted(DAY, 1)] == [0, 1, 2, 3]


def test_a_persons_exclusion_outlasts_a_new_delivery():
    pipeline = Pipeline()
    pipeline.deliver(0)
    pipeline.decide(0, "exclude")
    pipeline.deliver(0)
    assert quarantined(pipeline) == [0]


def test_an_edit_to_the_spec_lifts_no_quarantine_and_a_later_delivery_still_does():
    pipeline, day = Pipeline(), shifted(DAY, 1)
    for offset, failing in enumerate([None, "baseline", "baseline", None]):
        pipeline.run(offset, failing)
    window = DatasetVersion(day=day, settings="edited", revisions={day: "new"}, sizes={})
    made = pipeline.decisions + carried_over(pipeline.decisions, window, lambda _: False)
    assert (list(in_force(made, window.revisions)), carried_over(made, window, lambda _: False)) == ([day], [])
    assert not in_force(made, {day: "delivered again"})


def test_a_quarantined_day_that_is_taken_away_for_repair_is_learnt_once_it_is_back():
    pipeline, day = Pipeline(), shifted(DAY, 1)
    pipeline.run(0)
    pipeline.deliver(1)
    pipeline.decide(1, "exclude")
    pipeline.run(2)
    del pipeline.logs[day]
    pipeline.run(3)
    pipeline.deliver(1)
    pipeline.decide(1, "readmit")
    assert day in pipeline.run(4).coverage.learnt


def test_a_day_that_two_rolled_back_versions_learnt_is_blamed_on_the_first():
    pipeline = Pipeline()
    for offset in range(3):
        pipeline.run(offset)
    pipeline.versions[1:] = [replace(version, outcome="rolled_back") for version in pipeline.versions[1:]]
    pipeline.run(3)
    assert pipeline.excluded()[shifted(DAY, 1)].reason == "version 2, the first to learn it, was rolled back"
