"""The stages from planning to deployment, against real MLflow and the embedded server."""

import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import mlflow
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from freshrank.clients.registry import Registry
from freshrank.clients.serving import ServingClient
from freshrank.errors import FreshrankError, InputError, PermanentError, RefusedError
from freshrank.evaluation.gate import Verdict
from freshrank.evaluation.results import Evaluation
from freshrank.periods import shifted
from freshrank.settings import Settings
from freshrank.state.blobs import Blob
from freshrank.state.journal import history
from freshrank.state.quarantine import Quarantine
from freshrank.state.releases import ReleaseLog
from freshrank.state.runs import Run
from freshrank_jobs.cli.overrides import decide
from freshrank_jobs.release.folder import Entry, ServingFolder, model_server
from freshrank_jobs.release.overrides import approve
from freshrank_jobs.stages.runner import run_stage
from freshrank_jobs.training.served_model import from_any_copy
from freshrank_models.scorer import score
from freshrank_models.training import checkpoint
from tests.builders import DAY, STAGES, make_spec, shop_rows
from tests.jobs.pipeline import ROW, Pipeline


def test_good_days_go_live_a_bad_one_is_registered_but_never_served_and_a_rerun_adds_nothing(pipeline):
    first, bad = pipeline.run(0), pipeline.run(1, rows=shop_rows(4000, informative=False))
    assert (first.outcome, bad.outcome, pipeline.live(), pipeline.on_disk()) == ("promoted", "refused", 1, ["1"])
    third, fourth = pipeline.run(2), pipeline.run(3)
    assert (third.baseline_auc > 0.7, fourth.version, pipeline.live(), pipeline.on_disk()) == (True, 4, 4, ["3", "4"])
    assert (pipeline.run(0), pipeline.run(3), pipeline.live()) == (first, fourth, 4)
    assert len(history(pipeline.workspace)) == 4

    client = mlflow.MlflowClient()
    versions = {int(v.version): v for v in client.search_model_versions(f"name = '{pipeline.name}'")}
    assert sorted(versions) == [1, 2, 3, 4]
    assert (versions[2].tags["outcome"], versions[2].tags["reason"]) == ("refused", bad.reason)
    logged = client.get_run(versions[3].run_id).data
    assert (logged.metrics["auc"], logged.metrics["rival_auc"]) == (third.auc, third.baseline_auc)
    assert (logged.params["lineage.rival"], logged.params["model.hidden"]) == ("1", "[8]")
    last = Run(pipeline.workspace, fourth.run).require(Evaluation)
    assert (last.baselines["best_baseline"].version, last.main["best_baseline"].auc > 0.7) == (1, True)


def test_a_model_clearly_worse_than_the_champion_is_refused(pipeline):
    pipeline.run(0)
    undertrained = pipeline.run(1, model={"kind": "wide"}, train={"batch_size": 8192}, gate={"min_auc": 0.5})
    assert (undertrained.outcome, pipeline.live()) == ("refused", 1)
    assert "against version 1" in undertrained.reason


def test_a_run_goes_on_from_the_champion_without_touching_it_and_skips_an_excluded_day(pipeline):
    first = pipeline.run(0)
    files = sorted(Run(pipeline.workspace, first.run).checkpoint.folder.iterdir())
    before = [path.read_bytes() for path in files]
    spec, span = make_spec(name=pipeline.name), (shifted(DAY, 1),) * 2
    decide(pipeline.settings, spec, "exclude", span, "ann", "a bot storm")
    with pytest.raises(RefusedError, match=r"was excluded by .*: a bot storm"):
        pipeline.prepare(1)
    third = pipeline.run(2)
    decide(pipeline.settings, spec, "readmit", span, "ann", "they were people")
    fourth = pipeline.run(3)
    assert [(run.start, run.rows.trained) for run in (third, fourth)] == [
        ("Went on from version 1.", 4000),
        ("Went on from version 2.", 8000),
    ]
    assert fourth.rows.read == fourth.rows.trained + fourth.rows.held_out + fourth.rows.learnt_before
    assert [path.read_bytes() for path in files] == before


@pytest.mark.faults
def test_a_day_that_keeps_making_candidates_worse_is_quarantined_and_the_next_is_promoted(pipeline):
    pipeline.run(0)
    poison = shop_rows(40_000, 1)
    poison = poison.set_column(4, "_label_click", pc.subtract(1, poison["_label_click"]).cast("int8"))
    # Its newest slice is sound, so the holdout can tell.
    days = [pa.concat_tables([poison.slice(0, 30_000), shop_rows(10_000, 9)]), shop_rows(1200, 2), shop_rows(1200, 3)]
    runs = [pipeline.run(at, rows=rows, checks={"ignore": ["label_rate"]}) for at, rows in enumerate(days, 1)]
    assert [run.outcome for run in runs] == ["refused", "refused", "promoted"]
    assert [(decision.day, decision.by) for decision in Quarantine(pipeline.workspace).decisions()] == [
        (shifted(DAY, 1), "freshrank")
    ]


def test_a_custom_network_warm_starts_until_its_code_is_edited(pipeline, documented_network):
    model = {"kind": "custom", "network": "documented_network:DeepFM"}
    runs = [pipeline.run(offset, model=model) for offset in (0, 1)]
    documented_network.write_text(documented_network.read_text() + "# edited")
    runs.append(pipeline.run(2, model=model))
    assert [run.outcome for run in runs] == ["promoted", "promoted", "held"]
    assert (runs[1].start, "network's code changed" in runs[2].start) == ("Went on from version 1.", True)
    with pytest.raises(PermanentError, match="edited or removed since version 2"):  # As a refresh would load it.
        from_any_copy(Run(pipeline.workspace, runs[1].run), 2, pipeline.settings)
    with pytest.raises(InputError, match="there is no module"):
        pipeline.prepare(3, model={"kind": "custom", "network": "nowhere.nets:Net"})


def test_divergence_exports_nothing(pipeline):
    with pytest.raises(PermanentError, match="diverged by step 16"):
        pipeline.prepare(0, train={"learning_rate": 1e30})
    assert not list(pipeline.workspace.root.glob("runs/*/*"))


@pytest.mark.faults
def test_a_day_run_again_with_its_first_spec_puts_its_first_version_back(pipeline):
    pipeline.run(0)
    assert (pipeline.run(0, model={"kind": "wide"}).version, pipeline.live()) == (2, 2)
    assert (pipeline.run(0).version, pipeline.live(), pipeline.on_disk()) == (1, 1, ["1"])
    assert pipeline.run(1).start == "Went on from version 1."


def test_records_are_not_planned_under_a_spec_that_was_edited_after_they_were_extracted(pipeline):
    context = pipeline.prepare(0)
    swapped = make_spec(
        name=pipeline.name, features=context.spec.features.model_dump() | {"categorical": ["item", "user"]}
    )
    with pytest.raises(PermanentError, match="The spec has changed"):
        run_stage("plan", replace(context, spec=swapped, source=DAY))


def test_an_older_day_is_archived_and_is_not_judged_against_its_future(pipeline):
    pipeline.run(5)
    older = pipeline.run(2)
    assert (older.outcome, older.baseline_auc, pipeline.live()) == ("archived", None, 1)


@pytest.mark.faults
def test_a_champion_with_other_features_does_not_block_its_successor(pipeline):
    pipeline.run(0)
    changed = pipeline.run(1, features={"categorical": ["item"]})
    approve(pipeline.settings, pipeline.spec, 2, "ann", "the callers have moved")
    assert (changed.outcome, pipeline.live()) == ("held", 2)
    assert "was not compared" in changed.reason


@pytest.mark.faults
def test_a_label_made_harder_under_its_old_name_does_not_get_the_day_blamed(pipeline):
    pipeline.run(0)
    context = pipeline.prepare(
        1, shop_rows(4000, informative=False), stages=STAGES[1:-2], labels={"click": "dwell > 30"}
    )
    checks = {check.name: check.outcome for check in context.run().require(Verdict).checks}
    assert checks["labels"] == "skipped"


@pytest.mark.faults
def test_a_run_whose_baseline_was_replaced_meanwhile_is_not_released(pipeline):
    waiting = pipeline.prepare(1)
    pipeline.run(0)
    with pytest.raises(PermanentError, match="What is live changed"):
        run_stage("deploy", waiting)
    assert (pipeline.live(), history(pipeline.workspace)[0].outcome) == (2, "failed")


@pytest.mark.faults
def test_deployment_needs_only_the_registry_and_is_undone_if_the_alias_cannot_move(pipeline, monkeypatch):
    def down(*_):
        raise FreshrankError("MLflow is down")

    for offset in (0, 1):
        context = pipeline.prepare(offset)
        context.run().export.discard()
        with monkeypatch.context() as patch:
            patch.setattr(Registry, "set_alias", down)
            with pytest.raises(FreshrankError, match="MLflow is down"):
                run_stage("deploy", context)
        assert (pipeline.live(), pipeline.outcomes()[-1]) == (offset or None, "passed")
        run_stage("deploy", context)
        assert pipeline.live() == offset + 1


@pytest.mark.faults
def test_a_slow_model_is_not_released(pipeline):
    with pytest.raises(FreshrankError, match=r"ms for 50 rows, and gate.max_latency_ms allows 0.01"):
        pipeline.run(0, gate={"max_latency_ms": 0.01})
    assert (pipeline.live(), pipeline.on_disk()) == (None, [])


@pytest.mark.faults
def test_two_pipelines_release_to_one_server_at_once(services):
    both = [Pipeline(services) for _ in range(2)]
    contexts = [pipeline.prepare(0) for pipeline in both]
    with ThreadPoolExecutor() as threads:
        list(threads.map(partial(run_stage, "deploy"), contexts * 2))
    assert [(pipeline.live(), len(ReleaseLog(pipeline.workspace).newest(9))) for pipeline in both] == [(1, 1)] * 2


@pytest.mark.faults
def test_a_version_that_cannot_load_changes_nothing_live_and_a_retry_completes(pipeline, monkeypatch):
    pipeline.run(0)
    context, download = pipeline.prepare(1), Blob.copy_to

    def truncated(export, folder):
        download(export, folder)
        next((folder / "variables").glob("*.data-*")).write_bytes(b"")

    with monkeypatch.context() as patch:
        patch.setattr(Blob, "copy_to", lambda blob, folder, part="": part or truncated(blob, folder))
        with pytest.raises(FreshrankError, match="could not load version 2"):
            run_stage("deploy", context)
    assert (pipeline.live(), pipeline.on_disk()) == (1, ["1"])
    run_stage("deploy", context)
    assert pipeline.live() == 2

    with model_server(pipeline.settings.model_copy(update={"serving_url": None})) as restarted:
        scores = [
            ServingClient(url, pipeline.name).predict(ROW, ["click"])
            for url in (restarted, context.settings.serving_url)
        ]
    assert scores[0] == scores[1]


def test_an_unreachable_registry_is_not_read_as_a_first_run(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        uri = f"http://user:secret@127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(FreshrankError, match=r"MLflow at http://127\.0\.0\.1") as caught:
            Pipeline(Settings(home=tmp_path, mlflow_uri=uri)).prepare(0)
    assert "secret" not in str(caught.value)


def test_the_config_names_the_folder_as_the_server_sees_it_and_keeps_other_models(tmp_path):
    (tmp_path / "models.config").write_text('model_config_list { config { name: "theirs" base_path: "/elsewhere" } }')
    folder = ServingFolder(Settings(serving_folder=tmp_path, serving_mount="/mnt/"))
    folder.configure("ours", Entry(versions={3}, stable=3))
    assert all(f'base_path: "{path}"' in folder.config_file.read_text() for path in ("/elsewhere", "/mnt/models/ours"))


def test_a_number_that_another_registry_has_used_is_not_reused(settings):
    ServingFolder(settings).stage("shop", 1, "a run", lambda target: None)
    with pytest.raises(PermanentError, match="holds another model"):
        ServingFolder(settings).stage("shop", 1, "another run", lambda target: None)


def test_a_run_logs_its_costs_and_on_request_a_profile(services):
    pipeline = Pipeline(Settings(**services.model_dump() | {"profile": True, "table_memory": "1MB"}))
    summary = pipeline.run(0)
    client, (version,) = mlflow.MlflowClient(), pipeline.registered()
    metrics = client.get_run(version.run_id).data.metrics
    assert {stage: metrics[f"seconds.{stage}"] for stage in summary.seconds} == summary.seconds
    assert all(metrics[f"peak_mb.{stage}"] > 100 for stage in ("plan", "train", "evaluate", "register", "deploy"))
    assert (0 < metrics["train.input_wait"] < 1, metrics["train.passes"]) == (True, 1)
    (trace,) = Path(client.download_artifacts(version.run_id, "profile", services.home)).rglob("*.xplane.pb")
    assert b"ResourceScatterUpdate" in trace.read_bytes()


def test_an_int8_table_is_gated_as_it_is_served_and_needs_no_cold_start(pipeline):
    pipeline.run(0)
    rows = shop_rows(4000, 1)
    summary = pipeline.run(1, rows=rows, table={"serve_as": "int8"})
    held_out = rows.slice(3000).to_pydict()
    labels, client = held_out.pop("_label_click"), ServingClient(pipeline.settings.serving_url, pipeline.name)
    run = Run(pipeline.workspace, summary.run)
    gated, exact = run.require(Evaluation).main["candidate"].mean_score, checkpoint.load(run.checkpoint.folder)
    assert (summary.start, summary.rows.held_out) == ("Went on from version 1.", len(labels))
    served = np.mean(client.predict(held_out, ["click"])["click"])
    unrounded = score(exact, pipeline.workspace.records, run.plan.holdout).scores.mean(dtype=float)
    assert abs(served - gated) < 1e-7 < abs(unrounded - gated)
