import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import mlflow
import pyarrow.parquet as pq
import pytest

from freshrank.periods import shifted
from freshrank.state.journal import history
from freshrank.state.releases import ReleaseLog
from freshrank.state.runs import Run
from freshrank_jobs.context import Context
from freshrank_jobs.stages.runner import run_stage
from tests.builders import DAY, STAGES, make_spec, shop_rows


@pytest.mark.usefixtures("spark")
def test_killed_at_every_write_a_run_makes_one_version_and_the_alias_is_what_is_served(pipeline, tmp_path):
    days, settings = [DAY, shifted(DAY, 1)], pipeline.settings
    for seed, day in enumerate(days):
        pq.write_table(shop_rows(4000, seed), tmp_path / day)
    logs = {"path": f"{tmp_path}/{{day}}", "format": "parquet"}
    spec = make_spec(name=pipeline.name, logs=logs, labels={"click": "_label_click"})
    (tmp_path / "spec.yaml").write_text(spec.model_dump_json(exclude_defaults=True))
    context = Context(settings, spec, DAY)
    for stage in STAGES:
        context = replace(context, source=run_stage(stage, context))

    def kill_throughout(first, source):
        command = [sys.executable, "-m", "tests.jobs.killer", tmp_path / "spec.yaml", days[1], tmp_path, first, source]
        own = {"FRESHRANK_HOME": str(settings.home), "FRESHRANK_SERVING_URL": settings.serving_url}
        with pipeline.traffic() as reached:
            subprocess.run(command, cwd=Path(__file__).parents[2], env=os.environ | own, check=True)
        assert reached == {1, 2}

    kill_throughout("extract", "")
    last = history(pipeline.workspace)[-1]
    assert (pipeline.live(), pipeline.outcomes(), pipeline.on_disk()) == (2, ["promoted"] * 2, ["1", "2"])
    assert (last.outcome, last.rows.read) == ("promoted", 8000)
    assert len(ReleaseLog(pipeline.workspace).newest(9)) == len(history(pipeline.workspace)) == 2
    runs = mlflow.search_runs(experiment_names=[pipeline.name], output_format="list")
    assert len(mlflow.search_runs(experiment_names=[f"{pipeline.name}.live"])) == 1
    assert [(run.info.status, "seconds.deploy" in run.data.metrics) for run in runs] == [("FINISHED", True)] * 2
    assert Run(pipeline.workspace, last.run).plan.parent.version == 1

    kill_throughout("rollback", "1")
    assert (pipeline.live(), pipeline.outcomes(), pipeline.on_disk()) == (1, ["promoted", "rolled_back"], ["1"])
    kills = {stage: len(list((tmp_path / stage).iterdir())) for stage in (*STAGES, "rollback")}
    print(kills)
    assert min(kills.values()) >= 3
