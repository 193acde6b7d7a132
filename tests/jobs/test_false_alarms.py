"""Sixty ordinary days, extracted by Spark and checked one after another."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from freshrank.periods import periods_between, shifted
from freshrank.settings import shipped
from freshrank.spec.loading import load_spec
from freshrank.state.datasets import DataReports
from freshrank_jobs.context import Context
from freshrank_jobs.simulate import feed
from freshrank_jobs.stages.check import check_days
from freshrank_jobs.stages.extract import extract
from tests.builders import dataset_named

pytestmark = [pytest.mark.faults, pytest.mark.usefixtures("spark")]


def alarms(settings, spec, last):
    context, days = Context(settings, spec, last), periods_between(shifted(last, -59), last, hourly=False)
    window = dataset_named(context.workspace, extract(context))
    for day in days:
        excluded = check_days(context.workspace, spec, window.until(spec, day))
    reports = DataReports(context.workspace, window.settings)
    print(sum(len(reports.of(day).findings) for day in days), "checks:", [d.reason for d in excluded.values()])
    assert all(len(reports.of(day).findings) > 5 for day in days)
    return len(excluded)


def test_a_simulated_feed_with_quiet_weekends(settings, tmp_path):
    days, rng = periods_between("2026-01-05", "2026-03-08", hourly=False), np.random.default_rng(0)
    world, tables = feed.Feed(0, 4000, len(days)), []
    for number, day in enumerate(days):
        (rows,) = world.day(number, day)
        tables.append(rows.filter(rng.random(len(rows)) < rng.uniform(0.8, 1) * (0.5 if number % 7 > 4 else 1)))
    pq.write_table(pa.concat_tables(tables), tmp_path / "logs.parquet")
    pq.write_table(world.posts(), tmp_path / "posts.parquet")
    (tmp_path / "spec.yaml").write_text(feed.SPEC.replace("{name}", "feed").replace("logs/dt={day}", "logs.parquet"))
    assert alarms(settings, load_spec(tmp_path / "spec.yaml"), days[-1]) <= 2


@pytest.mark.usefixtures("public_data")
def test_movietweetings(settings):
    assert alarms(settings, load_spec(shipped("include/pipelines") / "movietweetings.yaml"), "2013-08-31") <= 2
