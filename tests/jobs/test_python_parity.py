"""The Python interface gives the scores of a real pipeline."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import freshrank
from freshrank.errors import InputError, PermanentError
from freshrank.evaluation.results import CANDIDATE, Evaluation
from freshrank.periods import shifted
from freshrank.spec.loading import load_spec, spec_text
from freshrank_jobs.cli.predict import Prediction
from freshrank_jobs.context import Context
from freshrank_jobs.simulate import Workload
from freshrank_jobs.simulate.write import simulate
from freshrank_jobs.stages.runner import run_stage
from tests.builders import DAY, STAGES


def test_fit_and_load_give_the_scores_that_the_pipeline_serves(services, tmp_path, monkeypatch):
    file = simulate(tmp_path / "news", Workload.NEWS, "frames", [shifted(DAY, -1), DAY], 4000, seed=0)
    file.write_text(spec_text(file, {"model.hidden": [16], "serving.sent": ["taste"], "gate.max_miscalibration": 1}))
    for part in tmp_path.glob("news/logs/*/part-00000.parquet"):
        part.rename(part.with_name("export.parquet"))
    monkeypatch.setenv("FRESHRANK_HOME", str(services.home))
    with pytest.raises(PermanentError, match="No model of frames is live"):
        freshrank.load(file)
    context = Context(services, load_spec(file), DAY)
    for stage in STAGES:
        context = replace(context, source=run_stage(stage, context))
    rows = pd.concat(map(pd.read_parquet, sorted(tmp_path.glob("news/logs/*/export.parquet"))), ignore_index=True)
    rows.to_parquet(tmp_path / "rows.parquet")
    served = [
        json.loads(line)["click"] for line in Prediction(services, context.spec, tmp_path / "rows.parquet").lines()
    ]
    assert np.std(served) > 0.02

    for model in (freshrank.fit(rows, file), freshrank.load(file), freshrank.load(str(file), version=1)):
        np.testing.assert_allclose(model.score(rows)["click"], served, atol=1e-5, rtol=0)
        assert model.why(rows.iloc[7])["click"].sum() == pytest.approx(served[7], abs=1e-5)
        assert model.metrics["click"]["auc"] == pytest.approx(context.run().require(Evaluation).main[CANDIDATE].auc)
    assert "frames, version 1" in repr(model)
    with pytest.raises(InputError, match="frames has no version 2"):
        freshrank.load(file, 2)
