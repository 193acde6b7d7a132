"""What the released commit stored in bulk storage, opened with today's code."""

from datetime import UTC, datetime, timedelta

import pyarrow.parquet as pq
import pytest

from freshrank.evaluation.results import CANDIDATE, Evaluation, Probe
from freshrank.evaluation.scoreboard import auc
from freshrank.logs.input_files import InputFiles
from freshrank.operations.retention import apply_retention
from freshrank.settings import Settings
from freshrank.spec.loading import load_spec
from freshrank.state.datasets import unverified_revision
from freshrank.state.journal import work_done
from freshrank.state.runs import Run
from freshrank.state.workspace import open_workspace
from freshrank_jobs.training.served_model import as_served, probe_of
from freshrank_models.scorer import Scorer, score
from tests.builders import DAY, shop_rows

pytestmark = pytest.mark.cluster

RELEASED_RUN = """
import sys
from dataclasses import replace
from pathlib import Path
from freshrank.settings import Settings
from freshrank.spec_file import load_spec
from freshrank_jobs.local.spark_session import quiet_spark
from freshrank_jobs.stages.context import Context
from freshrank_jobs.stages.runner import run_stage

quiet_spark(Settings(), 0)
context = Context(Settings(), load_spec(Path(sys.argv[1])), sys.argv[2])
for stage in ("extract", "check", "plan", "train", "evaluate"):
    context = replace(context, source=run_stage(stage, context))
print(context.source)
"""


def test_records_and_checkpoints_on_s3_are_found_after_the_import(released_python, s3, tmp_path):
    settings, spec_file = Settings(home=tmp_path / "home", bulk_storage=f"{s3}/released"), tmp_path / "shop.yaml"
    spec_file.write_text(
        "name: shop\nlogs: {path: '{day}.parquet'}\nlabels: {click: _label_click}\nfeatures: {categorical: [item]}\n"
    )
    pq.write_table(shop_rows(4000), tmp_path / f"{DAY}.parquet")
    variables = {"FRESHRANK_HOME": str(settings.home), "FRESHRANK_BULK_STORAGE": settings.bulk_storage}
    name = released_python("-c", RELEASED_RUN, spec_file, DAY, **variables).splitlines()[-1]

    spec, workspace = load_spec(spec_file), open_workspace(settings, "shop")
    run = Run(workspace, name)
    assert str(run.checkpoint).startswith(settings.bulk_storage)
    files = InputFiles.find(spec, DAY)
    assert workspace.revision(DAY, unverified_revision(workspace, files.settings, DAY, files.fingerprint(DAY))).exists()
    assert work_done(workspace, DAY, name).keys() == {"extract", "check", "plan", "train", "evaluate"}
    scored = score(as_served(run), workspace.records, run.plan.holdout)
    probed = probe_of(run, Scorer(as_served(run), workspace.records)).scores["click"]
    assert probed == pytest.approx(run.require(Probe).scores["click"], abs=1e-6)
    # Rows of one item tie, except in the last bit, which depends on their place in a batch.
    stored = run.require(Evaluation).main[CANDIDATE].auc
    assert auc(scored.labels[:, 0], scored.scores[:, 0]) == pytest.approx(stored, abs=0.001)

    place = run.checkpoint.location
    apply_retention(settings, spec, datetime.now(UTC) + timedelta(days=30))
    assert place.files() == {}
