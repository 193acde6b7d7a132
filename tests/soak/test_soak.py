"""Many nights in simulated time, through the real stages, with seeded faults.

The stages, Spark, PostgreSQL, MLflow's store, the model server, the full disk and the kills are real. Airflow's
scheduler is not, and MLflow is "down" when its address is a port that refuses connections.
"""

import os
import random
from collections import Counter
from datetime import timedelta

import pytest
import time_machine

from freshrank.clients.registry import Registry
from freshrank.evaluation.gate import Verdict
from freshrank.lifecycle.quarantine import in_force
from freshrank.operations.incidents import ABOUT_A_RUN, Incident
from freshrank.periods import end_of, shifted
from freshrank.state.journal import history
from freshrank.state.quarantine import Quarantine
from freshrank.state.releases import ReleaseLog
from freshrank.state.runs import Run, Versions
from freshrank_jobs.release.folder import model_server
from tests.soak.worker import Worker
from tests.soak.world import COPIES, UNUSABLE, World

pytestmark = pytest.mark.soak
DAYS, SEED = (int(os.environ.get(f"FRESHRANK_TEST_SOAK_{name}", usual)) for name, usual in (("DAYS", 18), ("SEED", 0)))
FIRST, QUIET_FIRST, QUIET_LAST, FAULTY_SHARE = "2025-01-01", 3, 3, 0.3


def planned_faults(kinds, chance):
    """Every kind happens, each about as often as the others, and faults may follow each other."""
    room = DAYS - QUIET_FIRST - QUIET_LAST
    faults = [kinds[at % len(kinds)] for at in range(max(round(FAULTY_SHARE * room), len(kinds)))]
    return [None] * QUIET_FIRST + chance.sample(faults + [None] * (room - len(faults)), room) + [None] * QUIET_LAST


@pytest.fixture(scope="module")
def soak(servers, postgres, tmp_path_factory):
    from tests.receivers import Pager, serving
    from tests.soak.nights import FAULTS, Nights

    folder, chance = tmp_path_factory.mktemp("soak"), random.Random(SEED)
    with serving(Pager(refusals=0)) as pager, pytest.MonkeyPatch.context() as patch:
        world, worker = World(folder, servers, postgres, pager), Worker(folder / "worker.log")
        for name, value in {"HOME": world.settings.home, "DATABASE_URL": postgres, "ALERTS": pager.url}.items():
            patch.setenv(f"FRESHRANK_{name}", str(value))
        patch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        try:
            with model_server(world.settings) as url, time_machine.travel(end_of(FIRST, "UTC")) as clock:
                world.settings = world.settings.model_copy(update={"serving_url": url})
                nights = Nights(world, worker, pager, clock, chance)
                for at, fault in enumerate(planned_faults(FAULTS, chance)):
                    told = len(pager.taken)
                    nights.live_through(day := shifted(FIRST, at), fault)
                    with (folder / "nights.log").open("a") as log:
                        print(
                            day,
                            nights.runs[day],
                            nights.served[-1][1],
                            pager.titles()[told:],
                            nights.surprises,
                            file=log,
                        )
                worker.stop()
                yield nights
        finally:
            worker.stop()
            world.close()


def test_only_versions_that_passed_are_served_and_none_after_its_rollback(soak):
    workspace = soak.pipeline.workspace
    served = [(moment, number) for moment, number in soak.served if number]
    versions = {number: Versions(workspace).get(number) for _, number in served}
    assert all(Run(workspace, version.run).require(Verdict).passed for version in versions.values())
    assert soak.rollbacks
    for since, rolled_back in soak.rollbacks:
        assert rolled_back not in {number for moment, number in served if moment >= since}
    assert all(number for moment, number in soak.served if moment >= served[0][0])
    live = ReleaseLog(workspace).live
    assert served[-1][1] == live.version == Registry(soak.world.settings, "shop").champion()
    assert live.day == max(soak.runs)
    outcomes = Counter(Versions(workspace).get(run.version).outcome for run in history(workspace) if run.version)
    print(f"{DAYS} days: {dict(soak.counts)}. Versions: {dict(outcomes)}, of which {len(versions)} were served.")


def test_rows_add_up_to_those_delivered_and_no_lineage_learns_a_slice_twice(soak):
    workspace, delivered = soak.pipeline.workspace, soak.world.delivered
    runs = {each.version: Run(workspace, each.run).plan for each in history(workspace) if each.version}
    for plan in runs.values():
        for day, manifest_rows in _rows_by_day(plan).items():
            assert manifest_rows <= max(delivered[day]) - UNUSABLE - COPIES
        learnt, ancestor = [], plan
        while ancestor:
            learnt += [part.id for part in ancestor.train]
            ancestor = ancestor.parent and runs[ancestor.parent.version]
        assert len(learnt) == len(set(learnt))
        assert not set(learnt) & {part.id for part in plan.holdout}
        assert _rows_by_day(plan)[plan.day] + UNUSABLE + COPIES in delivered[plan.day]
    for run in (each for each in history(workspace) if each.version):
        rows = run.rows
        assert rows.learnt_before >= 0
        assert rows.rejected % UNUSABLE == 0
        assert rows.duplicates == rows.rejected // UNUSABLE * COPIES
        assert rows.read in _sums([delivered[day] for day in sorted(delivered) if day <= run.day][-12:])
    print(f"{len(runs)} runs learnt {sum(plan.train_rows for plan in runs.values()):,} rows.")


def test_the_live_model_has_only_the_last_delivery_of_each_day_and_no_day_that_is_in_quarantine(soak):
    workspace, rows = soak.pipeline.workspace, Counter()
    plan = ancestor = Run(workspace, ReleaseLog(workspace).live.run).plan
    while ancestor:
        for part in ancestor.train:
            rows[part.day] += part.rows
        ancestor = ancestor.parent and Run(workspace, ancestor.parent.run).plan
    for day in rows.keys() - {plan.day, *plan.coverage.skipped, *plan.coverage.left_out}:
        assert rows[day] + UNUSABLE + COPIES == soak.world.delivered[day][-1], day
    revisions = {day: revision for day, (_, revision) in plan.learnt_from.items()}
    assert not in_force(Quarantine(workspace).decisions(), revisions).keys() & rows.keys()
    unlearning = [run.outcome for run in history(workspace) if run.unlearnt]
    assert "promoted" in unlearning
    print(f"Runs that unlearnt a day: {dict(Counter(unlearning))}.")


def _rows_by_day(plan):
    rows = Counter()
    for part in (*plan.train, *plan.holdout):
        rows[part.day] += part.rows
    return rows


def _sums(days):
    """All that one delivery each of some of these days can add up to."""
    totals = {0}
    for sizes in days:
        totals |= {total + size for total in totals for size in sizes}
    return totals


def test_each_missed_window_is_paged_once_and_no_other(soak):
    missed = {day for day, run in soak.runs.items() if run.state != "success" or run.ended > run.due}
    pages = [each for each in soak.pager.taken if each["type"] == "failure"]
    assert len({each["incident"] for each in pages}) == len(pages)
    stored = {each.id: each for each in soak.pipeline.workspace.documents.all(Incident).values()}
    about_runs = [stored[page["incident"]] for page in pages if page["incident"] in stored]
    about_runs = [each for each in about_runs if each.alert.kind in ABOUT_A_RUN]
    assert missed
    assert sorted(each.days for each in about_runs) == [[day] for day in sorted(missed)]
    for incident in about_runs:
        assert incident.opened < soak.runs[incident.days[0]].due + timedelta(minutes=1)
    kinds = Counter(each["title"].rpartition(": ")[2] for each in soak.pager.taken if each["type"] != "success")
    print(f"{len(missed)} windows were missed, and each was paged once. All alerts: {dict(kinds)}.")


def test_it_recovers_with_only_the_help_that_alerts_ask_for(soak):
    opened, closed = (
        {each["incident"] for each in soak.pager.taken if (each["type"] == "success") == is_over}
        for is_over in (False, True)
    )
    assert opened == closed
    assert soak.surprises == []
    days = list(soak.runs)
    unprovoked = [
        day
        for at, day in enumerate(days)
        if soak.runs[day].state != "success"
        and not any(soak.runs[each].fault for each in days[max(at - 2, 0) : at + 1])
    ]
    # The gate may refuse a good model by chance, and the next day makes up for it.
    assert all("The model is refused" in soak.runs[day].error for day in unprovoked)
    assert len(unprovoked) <= 0.03 * DAYS
    print(f"Help: {dict(Counter(what for _, what in soak.help))}. Refused with no fault in three days: {unprovoked}.")
