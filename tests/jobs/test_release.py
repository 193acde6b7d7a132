"""The stages from planning to deployment, against real MLflow and the embedded server."""

import shutil
import socket
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

import mlflow
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from freshrank.errors import FreshrankError, InputError, PermanentError, RefusedError
from freshrank.gate import Evaluation
from freshrank.history import history
from freshrank.periods import shifted
from freshrank.quarantine import decisions
from freshrank.registry import Registry
from freshrank.runs import Run
from freshrank.serving_client import ServingClient
from freshrank.settings import Settings
from freshrank_jobs.cli.quarantine import decide
from freshrank_jobs.local.model_server import model_server
from freshrank_jobs.serving_folder import ServingFolder
from freshrank_jobs.stages.context import Context
from freshrank_jobs.stages.runner import run_stage
from freshrank_models import checkpoint
from freshrank_models.scoring import score
from tests.builders import DAY, make_spec, publish_day, shop_rows

ROW = {"user": ["1"], "item": ["2"], "tags": [""], "price": [3.0]}
_numbers = count()


class Pipeline:
    def __init__(self, settings):
        self.settings, self.name = settings, f"shop{next(_numbers)}"

    def prepare(self, offset, rows=None, **sections):
        """Every stage but the last."""
        context = Context(self.settings, make_spec(name=self.name, **sections), shifted(DAY, offset))
        self.workspace = context.workspace
        source = publish_day(self.workspace, context.spec, context.day, rows or shop_rows(4000, offset))
        for stage in ("plan", "train", "evaluate", "gate", "register"):
            source = run_stage(stage, replace(context, source=source))
        return replace(context, source=source)

    def run(self, offset, **options):
        context = self.prepare(offset, **options)
        with suppress(RefusedError):
            run_stage("deploy", context)
        return next(summary for summary in history(self.workspace) if summary.run == context.source)

    def live(self):
        """The version that `stable` serves, which must be the champion too."""
        champion = Registry(self.settings, self.name).champion()
        served = ServingClient(self.settings.serving_url, self.name).stable_version()
        assert served == (champion and champion.number)
        return served

    def on_disk(self):
        return sorted(path.name for path in (self.settings.serving_folder / "models" / self.name).iterdir())


@pytest.fixture
def pipeline(services):
    return Pipeline(services)


def test_good_days_go_live_a_bad_one_is_registered_but_never_served_and_a_rerun_adds_nothing(pipeline):
    first, bad = pipeline.run(0), pipeline.run(1, rows=shop_rows(4000, informative=False))
    assert (first.outcome, bad.outcome, pipeline.live(), pipeline.on_disk()) == ("promoted", "refused", 1, ["1"])
    third, fourth = pipeline.run(2), pipeline.run(3)
    assert (third.rival_auc > 0.7, fourth.version, pipeline.live(), pipeline.on_disk()) == (True, 4, 4, ["3", "4"])
    assert (pipeline.run(0), pipeline.run(3), pipeline.live()) == (first, fourth, 4)
    assert len(history(pipeline.workspace)) == 4

    client = mlflow.MlflowClient()
    versions = {int(v.version): v for v in client.search_model_versions(f"name = '{pipeline.name}'")}
    assert sorted(versions) == [1, 2, 3, 4]
    assert (versions[2].tags["outcome"], versions[2].tags["reason"]) == ("refused", bad.reason)
    logged = client.get_run(versions[3].run_id).data
    assert (logged.metrics["auc"], logged.metrics["rival_auc"]) == (third.auc, third.rival_auc)
    assert (logged.params["lineage.rival"], logged.params["model.hidden"]) == ("1", "[8]")


def test_a_model_clearly_worse_than_the_champion_is_refused(pipeline):
    pipeline.run(0)
    undertrained = pipeline.run(1, model={"kind": "wide"}, train={"batch_size": 8192}, gate={"min_auc": 0.5})
    assert (undertrained.outcome, pipeline.live()) == ("refused", 1)
    assert "against version 1" in undertrained.reason


def test_a_run_goes_on_from_the_champion_without_touching_it_and_skips_an_excluded_day(pipeline):
    first = pipeline.run(0)
    files = sorted((pipeline.workspace.runs / first.run / "checkpoint").iterdir())
    before = [path.read_bytes() for path in files]
    spec, span = make_spec(name=pipeline.name), (shifted(DAY, 1),) * 2
    decide(pipeline.settings, spec, "exclude", span, "a bot storm")
    with pytest.raises(RefusedError, match=r"was excluded by .*: a bot storm"):
        pipeline.prepare(1)
    third = pipeline.run(2)
    decide(pipeline.settings, spec, "readmit", span, "they were people")
    fourth = pipeline.run(3)
    assert [(run.start, run.rows.trained) for run in (third, fourth)] == [
        ("Went on from version 1.", 4000),
        ("Went on from version 2.", 8000),
    ]
    assert fourth.rows.read == fourth.rows.trained + fourth.rows.held_out + fourth.rows.learnt_before
    assert [path.read_bytes() for path in files] == before


def test_a_day_that_keeps_making_candidates_worse_is_quarantined_and_the_next_is_promoted(pipeline):
    pipeline.run(0)
    poison = shop_rows(40_000, 1)
    poison = poison.set_column(4, "_label_click", pc.subtract(1, poison["_label_click"]).cast("int8"))
    # Its newest slice is sound, so the holdout can tell.
    runs = [pipeline.run(1, rows=pa.concat_tables([poison.slice(0, 30_000), shop_rows(10_000, 9)]))]
    runs += [pipeline.run(offset, rows=shop_rows(1200, offset)) for offset in (2, 3)]
    assert [run.outcome for run in runs] == ["refused", "refused", "promoted"]
    assert [(decision.day, decision.by) for decision in decisions(pipeline.workspace)] == [
        (shifted(DAY, 1), "freshrank")
    ]


def test_a_custom_network_warm_starts_until_its_code_is_edited(pipeline, documented_network):
    model = {"kind": "custom", "network": "documented_network:DeepFM"}
    runs = [pipeline.run(offset, model=model) for offset in (0, 1)]
    documented_network.write_text(documented_network.read_text() + "# edited")
    runs.append(pipeline.run(2, model=model))
    assert [run.outcome for run in runs] == ["promoted"] * 3
    assert (runs[1].start, "network's code changed" in runs[2].start) == ("Went on from version 1.", True)
    with pytest.raises(InputError, match="there is no module"):
        pipeline.prepare(3, model={"kind": "custom", "network": "nowhere.nets:Net"})


def test_divergence_exports_nothing(pipeline, monkeypatch):
    monkeypatch.setattr("freshrank_models.trainer.DENSE_RATE", 1e30)
    with pytest.raises(PermanentError, match="diverged by step 16"):
        pipeline.prepare(0)
    assert [path.name for path in pipeline.workspace.runs.glob("*/*")] == ["plan.json"]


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
    assert (older.outcome, older.rival_auc, pipeline.live()) == ("archived", None, 1)


def test_a_champion_with_other_features_does_not_block_its_successor(pipeline):
    pipeline.run(0)
    changed = pipeline.run(1, features={"categorical": ["item"]})
    assert (changed.outcome, pipeline.live()) == ("promoted", 2)
    assert "was not compared" in changed.reason


def test_a_run_whose_rival_was_replaced_meanwhile_is_not_released(pipeline):
    waiting = pipeline.prepare(1)
    pipeline.run(0)
    with pytest.raises(PermanentError, match="Another version was promoted"):
        run_stage("deploy", waiting)
    assert (pipeline.live(), history(pipeline.workspace)[0].outcome) == (2, "failed")


def test_deployment_needs_only_the_registry_and_survives_a_crash_at_each_step(pipeline, monkeypatch):
    context = pipeline.prepare(0)
    shutil.rmtree(context.run().export)
    shutil.rmtree(context.run().checkpoint)
    for owner, step in [(Registry, "download"), (ServingFolder, "make_stable"), (Registry, "record_outcome")]:

        def crash_after(*arguments, real=getattr(owner, step)):  # noqa: B008
            real(*arguments)
            raise SystemExit

        with monkeypatch.context() as patch, pytest.raises(SystemExit):  # noqa: PT012
            patch.setattr(owner, step, crash_after)
            run_stage("deploy", context)
    run_stage("deploy", context)
    assert (pipeline.live(), pipeline.on_disk()) == (1, ["1"])


def test_a_version_that_cannot_load_changes_nothing_live_and_a_retry_completes(pipeline, monkeypatch):
    pipeline.run(0)
    context, download = pipeline.prepare(1), Registry.download

    def truncated(registry, version, folder):
        download(registry, version, folder)
        next((folder / "variables").glob("*.data-*")).write_bytes(b"")

    with monkeypatch.context() as patch:
        patch.setattr(Registry, "download", truncated)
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
    class Obliging:
        address = "nowhere"

        def state(self, _):
            return type("State", (), {"state": "AVAILABLE", "error": None})

        def stable_version(self):
            return 3

    (tmp_path / "models.config").write_text('model_config_list { config { name: "theirs" base_path: "/elsewhere" } }')
    folder = ServingFolder(Settings(serving_folder=tmp_path, serving_mount="/mnt/"))
    folder.stage("ours", 3, "a run", lambda target: None)
    folder.make_stable("ours", 3, Obliging())
    assert all(f'base_path: "{path}"' in folder.config_file.read_text() for path in ("/elsewhere", "/mnt/models/ours"))


def test_a_number_that_another_registry_has_used_is_not_reused(settings):
    ServingFolder(settings).stage("shop", 1, "a run", lambda target: None)
    with pytest.raises(PermanentError, match="holds another model"):
        ServingFolder(settings).stage("shop", 1, "another run", lambda target: None)


def test_a_run_logs_its_costs_and_on_request_a_profile(services):
    pipeline = Pipeline(Settings(**services.model_dump() | {"profile": True, "table_memory": "1MB"}))
    summary = pipeline.run(0)
    client, (version,) = mlflow.MlflowClient(), Registry(services, pipeline.name).versions()
    metrics = client.get_run(version.mlflow_run).data.metrics
    assert {stage: metrics[f"seconds.{stage}"] for stage in summary.seconds} == summary.seconds
    assert all(metrics[f"peak_mb.{stage}"] > 100 for stage in ("plan", "train", "evaluate", "register", "deploy"))
    assert (0 < metrics["train.input_wait"] < 1, metrics["train.passes"]) == (True, 1)
    (trace,) = Path(client.download_artifacts(version.mlflow_run, "profile", services.home)).rglob("*.xplane.pb")
    assert b"ResourceScatterUpdate" in trace.read_bytes()


def test_an_int8_table_is_gated_as_it_is_served_and_needs_no_cold_start(pipeline):
    pipeline.run(0)
    rows = shop_rows(4000, 1)
    summary = pipeline.run(1, rows=rows, table={"serve_as": "int8"})
    held_out = rows.slice(3000).to_pydict()
    labels, client = held_out.pop("_label_click"), ServingClient(pipeline.settings.serving_url, pipeline.name)
    run = Run(pipeline.workspace, summary.run)
    gated, exact = Evaluation.read(run.evaluation_file).candidate["click"].mean_score, checkpoint.load(run.checkpoint)
    assert (summary.start, summary.rows.held_out) == ("Went on from version 1.", len(labels))
    served = np.mean(client.predict(held_out, ["click"])["click"])
    unrounded = score(exact, pipeline.workspace.records, run.plan.holdout).scores.mean(dtype=float)
    assert abs(served - gated) < 1e-7 < abs(unrounded - gated)
