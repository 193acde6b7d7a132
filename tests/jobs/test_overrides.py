import socket
import sys
from contextlib import ExitStack

import mlflow
import pytest

from freshrank.clients.registry import Registry
from freshrank.clients.serving import ServingClient
from freshrank.errors import FreshrankError, InputError, PermanentError
from freshrank.periods import shifted
from freshrank.state.quarantine import Quarantine
from freshrank.state.releases import ReleaseLog
from freshrank.state.workspace import open_workspace
from freshrank_jobs.cli.overrides import decide, show_suspects
from freshrank_jobs.cli.status import read_status, show_status
from freshrank_jobs.release.folder import model_server
from freshrank_jobs.release.overrides import promote, roll_back
from freshrank_jobs.release.recovery import mirror_state
from freshrank_jobs.release.rollout import URGENT_LEASE, Rollout
from freshrank_jobs.stages.runner import run_stage
from tests.builders import DAY


@pytest.mark.faults
def test_a_rolled_back_version_stays_out_and_an_older_one_comes_back_from_the_registry(pipeline):
    settings, spec = pipeline.settings, pipeline.spec
    with pytest.raises(InputError, match="has none"):
        roll_back(settings, spec, None, "on-call", "")
    pipeline.run(0)
    pipeline.run(1)
    run_stage("deploy", third := pipeline.prepare(2))
    with pipeline.traffic() as reached:
        roll_back(settings, spec, None, "on-call", "clicks fell")
        run_stage("deploy", third)
    assert reached <= {2, 3}
    assert (pipeline.live(), pipeline.on_disk(), pipeline.outcomes()[2]) == (2, ["2"], "rolled_back")
    tags = mlflow.MlflowClient().get_model_version(pipeline.name, "3").tags
    assert tags["reason"] == "on-call put version 2 in its place: clicks fell"
    with pytest.raises(InputError, match=r"has 1\. `freshrank promote`"):
        roll_back(settings, spec, 3, "on-call", "")

    assert (pipeline.run(3).start, pipeline.live()) == ("Went on from version 2.", 4)
    assert [decision.day for decision in Quarantine(pipeline.workspace).decisions()] == [shifted(DAY, 2)]
    for _ in range(2):
        roll_back(settings, spec, 1, "on-call", "still low")
    assert (pipeline.live(), pipeline.outcomes()) == (1, ["promoted", *["rolled_back"] * 3])
    overrides = read_status(settings, pipeline.spec).overrides
    assert [(change.version, change.by, change.reason) for change in overrides] == [
        (2, "on-call", "clicks fell"),
        (1, "on-call", "still low"),
    ]
    with model_server(settings.model_copy(update={"serving_url": None})) as restarted:
        pipeline.settings = settings.model_copy(update={"serving_url": restarted})
        assert pipeline.live() == 1


def test_the_day_of_a_rolled_back_version_is_shown_and_can_be_readmitted_before_the_next_run(pipeline, capsys):
    settings, spec, day = pipeline.settings, pipeline.spec, shifted(DAY, 1)
    pipeline.run(0)
    pipeline.run(1)
    roll_back(settings, spec, None, "on-call", "a slip", keep_days=True)
    assert read_status(settings, spec).quarantine == []
    assert day in pipeline.prepare(2, stages=["plan"]).run().plan.coverage.learnt
    promote(settings, spec, 2, "on-call", "it was sound")
    assert read_status(settings, pipeline.spec).quarantine == []

    roll_back(settings, spec, None, "on-call", "a bug in the app")
    show_suspects(settings, spec)
    show_status(status := read_status(settings, pipeline.spec))
    assert ([decision.day for decision in status.quarantine], status.rolled_back) == ([day], [2])
    shown = " ".join(capsys.readouterr().out.split())
    assert f"Later runs leave out {day}." in shown
    assert f"{day} rolled back 2" in shown

    decide(settings, spec, "readmit", (day, day), "ann", "the data was fine")
    assert day in pipeline.prepare(2, stages=["plan"]).run().plan.coverage.learnt
    assert [decision.action for decision in read_status(settings, pipeline.spec).quarantine] == ["exclude", "readmit"]


def test_a_refused_version_that_is_promoted_is_the_next_parent(pipeline):
    pipeline.run(0)
    assert pipeline.run(1, gate={"min_auc": 0.99}).outcome == "refused"
    with pytest.raises(InputError, match="has no version 9"):
        promote(pipeline.settings, pipeline.spec, 9, "on-call", "a typo")
    promote(pipeline.settings, pipeline.spec, 2, "on-call", "the floor was a typo")
    plan = pipeline.prepare(2, stages=["plan"]).run().plan
    assert (pipeline.live(), plan.parent.version, plan.best_baseline) == (2, 2, None)


@pytest.mark.faults
def test_a_rollback_goes_ahead_with_a_server_and_mlflow_down_and_the_next_run_tells_mlflow(pipeline, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    services = pipeline.settings
    pipeline.run(0)
    pipeline.run(1)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nobody = f"http://127.0.0.1:{closed.getsockname()[1]}"
        broken = services.model_copy(update={"serving_url": f"{nobody},{services.serving_url}", "mlflow_uri": nobody})
        with pytest.raises(FreshrankError, match=r"Version 1 is live, but .* does not answer .* MLflow at"):
            roll_back(broken, pipeline.spec, None, "on-call", "an outage")
    assert (pipeline.servers()[0].answering(), Registry(services, pipeline.name).champion()) == (1, 2)
    context = pipeline.prepare(2, stages=["plan"])
    assert (context.run().plan.parent.version, pipeline.live()) == (1, 1)


def test_storage_that_knows_of_no_release_leaves_the_server_and_the_alias_alone(pipeline, tmp_path):
    pipeline.run(0)
    elsewhere = pipeline.settings.model_copy(update={"storage": tmp_path})
    with pytest.raises(InputError, match=r"knows of no release\. Set FRESHRANK_STORAGE"):
        roll_back(elsewhere, pipeline.spec, None, "on-call", "")
    with pytest.raises(InputError, match="knows of no release"):
        mirror_state(open_workspace(elsewhere, pipeline.name), Registry(elsewhere, pipeline.name))
    assert pipeline.live() == 1
    with pytest.raises(PermanentError, match="Version 1 is live, and the registry does not have it"):
        mirror_state(pipeline.workspace, Registry(pipeline.settings, "empty"))


@pytest.mark.faults
def test_a_release_gives_way_to_a_rollback_and_the_next_plan_mends_one_that_was_killed(pipeline, monkeypatch):
    pipeline.run(0)
    context = pipeline.prepare(1)
    with pipeline.workspace.lease(URGENT_LEASE), pytest.raises(FreshrankError, match="gave way to a rollback"):
        run_stage("deploy", context)
    with monkeypatch.context() as patch:
        patch.setattr(Rollout, "_restore", lambda *_: None)
        patch.setattr(ReleaseLog, "add", lambda *_: sys.exit())
        with pytest.raises(SystemExit):
            run_stage("deploy", context)
    assert pipeline.servers()[0].answering() == 2
    pipeline.prepare(2, stages=["plan"])
    assert (pipeline.live(), pipeline.on_disk()) == (1, ["1"])


def test_a_rollback_gives_way_to_another_only_once_a_server_is_overdue(pipeline, monkeypatch):
    for offset in range(3):
        pipeline.run(offset)
    answering = ServingClient.answering

    def roll_back_while_another_waits():
        with ExitStack() as other, monkeypatch.context() as patch:

            def lagging(*_):
                other.enter_context(pipeline.workspace.lease(URGENT_LEASE))
                patch.setattr(ServingClient, "answering", answering)

            patch.setattr(ServingClient, "answering", lagging)
            roll_back(pipeline.settings, pipeline.spec, None, "ann", "clicks fell")

    roll_back_while_another_waits()
    assert pipeline.live() == 2
    monkeypatch.setattr("freshrank_jobs.release.rollout.URGENT_TURN_SECONDS", 0)
    with pytest.raises(FreshrankError, match=r"Version 1 is live, but that is not confirmed .* gave way to a rollback"):
        roll_back_while_another_waits()


def test_an_override_that_would_change_nothing_or_comes_too_late_says_so(pipeline):
    for offset in range(3):
        pipeline.run(offset)
    settings, spec = pipeline.settings, pipeline.spec
    with pytest.raises(InputError, match="Nothing was changed, because version 3 is live already"):
        roll_back(settings, spec, 3, "ann", "3 is bad")
    roll_back(settings, spec, None, "ann", "3 is bad", if_live=3)
    with pytest.raises(InputError, match=r"version 3 is not live any more: version 2 is, since .* by ann"):
        roll_back(settings, spec, None, "bob", "3 is bad", if_live=3)
    with pytest.raises(InputError, match="version 3 is not live any more"):
        promote(settings, spec, 1, "bob", "3 is bad", if_live=3)
    assert pipeline.live() == 2
