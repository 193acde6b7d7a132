"""Logs of up to 16 MB that need no SQL are extracted and refreshed without Spark."""

import subprocess
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pandas as pd
import pytest

from freshrank.periods import shifted
from freshrank.settings import Settings
from freshrank.state.datasets import as_extracted
from freshrank.state.releases import Snapshot, fit_of
from freshrank_jobs.context import Context
from freshrank_jobs.extract import engine
from freshrank_jobs.extract.job import newest_snapshot
from tests.builders import DAY
from tests.jobs.impressions import deliver, extracted, impressions, refusal, spec_for

HISTORY = {"counters": {"seen": {"by": "item"}}, "sequences": {"recent": {"by": "user", "of": "item"}}}
MIDNIGHT = datetime.fromisoformat(shifted(DAY, 1)).replace(tzinfo=UTC)


def run_and_refresh(folder):
    """`long` shares a column with a label, so the leak check has to try it."""
    for day in (DAY, shifted(DAY, 1)):
        deliver(folder, impressions(day, 3000).assign(length=lambda rows: rows.user % 60), day)
    pd.DataFrame({"item": range(40), "brand": list("ab") * 20}).to_csv(folder / "items.csv", index=False)
    logs = {"joins": [{"path": f"{folder}/items.csv", "key": "item"}], "derive": {"long": "length > 99"}}
    labels = {"click": "clicked", "finished": "length > 30"}
    for name, history in (("plain", {}), ("counted", HISTORY)):
        features = {"categorical": ["user", "item", "brand", "long"], "wide_crosses": "auto"} | history
        settings, spec = Settings(home=folder / name), spec_for(folder, logs, features=features, labels=labels)
        assert not refusal(settings, spec)
        spec = as_extracted(Context(settings, spec, DAY).workspace, spec)
        live = Snapshot(fits=fit_of(spec), cutoff=MIDNIGHT, history=None, joined_tables=None)
        snapshot = newest_snapshot(Context(settings, spec, DAY), live, MIDNIGHT + timedelta(hours=25))
        assert snapshot.cutoff == MIDNIGHT + timedelta(days=1)
        assert bool(snapshot.history) == bool(history)


def test_a_small_day_and_its_refresh_do_not_even_import_spark(tmp_path):
    program = f"""
import pathlib, sys
from tests.jobs.test_small_days import run_and_refresh
run_and_refresh(pathlib.Path({str(tmp_path)!r}))
assert "pyspark" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[2], check=True)


@pytest.mark.parametrize("history", [{}, HISTORY], ids=["plain", "counted"])
def test_logs_just_under_the_limit_do_not_start_spark_in_a_later_step(settings, tmp_path, monkeypatch, history):
    rows = impressions(count=5000).drop(columns="event")
    deliver(tmp_path, pd.concat([rows, rows[:100]]))
    monkeypatch.setattr(engine, "DRIVER_BYTES", (tmp_path / "logs" / DAY / "0.parquet").stat().st_size)
    monkeypatch.setattr(engine.Engine, "_context", property(lambda _: pytest.fail("Spark was started")))
    (manifest,) = extracted(settings, spec_for(tmp_path, features=history))
    assert manifest.kept == 5000
