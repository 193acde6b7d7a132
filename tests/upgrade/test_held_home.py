"""A home that the second release made, with counters, a held version and a canary, opened with today's code."""

import pyarrow.parquet as pq
import pytest

from freshrank.settings import Settings
from freshrank.state.journal import recent_quality
from freshrank.state.releases import challenger_of
from freshrank.state.runs import Run
from freshrank_jobs.release.folder import model_server
from tests.builders import with_column
from tests.upgrade.make_held_home import DAYS, rankings, run_day

pytestmark = pytest.mark.state


@pytest.fixture
def settings(held):
    with model_server(Settings(home=held.home)) as url:
        held.freshrank.environment["FRESHRANK_SERVING_URL"] = url
        yield Settings(home=held.home, serving_url=url)


def with_keys_of(then, now):
    """Drop the keys that have been added since."""
    if isinstance(then, dict) and isinstance(now, dict):
        return {key: with_keys_of(then[key], value) for key, value in now.items() if key in then}
    if isinstance(then, list) and len(then) == len(now):
        return list(map(with_keys_of, then, now))
    return now


def assert_each_row_is_learnt_once(run, logs):
    plan = ancestor = run.plan
    slices = [*plan.holdout]
    while ancestor:
        slices += ancestor.train
        ancestor = ancestor.parent and Run(run.workspace, ancestor.parent.run).plan
    assert len({part.id for part in slices}) == len(slices)
    assert sum(part.rows for part in slices) == sum(pq.read_metadata(file).num_rows for file in logs.rglob("*.parquet"))


def test_the_home_holds_what_the_other_tests_rely_on(held):
    paper, shop = held.status["paper"], held.status["shop"]
    assert [run["outcome"] for run in paper["runs"]] == ["promoted", "promoted", "held"]
    assert paper["live"]["features_as_of"] == "2026-03-05T09:00:00Z"
    assert [run["outcome"] for run in shop["runs"]] == ["promoted", "archived", "held"]
    assert "challenger_gain" in shop["live_quality"][-1]
    assert {name: sorted(versions) for name, versions in held.scores.items()} == {
        "paper": ["2", "3"],
        "shop": ["1", "3"],
    }


def test_the_history_opens_whole_and_each_user_gets_the_same_version_and_scores(held, settings):
    for name, then in held.status.items():
        assert with_keys_of(then, held.freshrank.status(getattr(held, name))) == then
        assert rankings(settings.serving_url, name) == held.scores[name]


@pytest.mark.usefixtures("spark")
def test_the_held_version_is_approved_and_the_next_run_goes_on_from_it(held, settings):
    held.freshrank("approve", held.paper, 3, "--reason=it looks fine")
    assert rankings(settings.serving_url, "paper")["3"].items() >= held.scores["paper"]["3"].items()
    articles = pq.read_table(table := held.paper.with_name("articles.parquet"))
    pq.write_table(with_column(articles, "topic", articles["topic"].to_pylist()[::-1]), table)  # It is no correction.
    run = run_day(settings, held.paper, DAYS[4]).run()
    assert run.plan.start == "Went on from version 3."
    assert_each_row_is_learnt_once(run, held.folder / "paper/logs")
    assert challenger_of(run.workspace).number == 4
    assert "against version 3's" in challenger_of(run.workspace).hold.reason


def test_a_rollback_serves_the_older_version_with_the_newest_features(held, settings):
    said = held.freshrank("rollback", held.paper, "--keep-days").stdout
    assert "It has the features as of 2026-03-05 09:00 UTC." in said
    assert list(rankings(settings.serving_url, "paper")) == ["1"]
    held.freshrank("promote", held.paper, 2, "--reason=it was sound")
    scores = rankings(settings.serving_url, "paper")["2"]
    for user, then in held.scores["paper"]["2"].items():
        assert scores[user] == pytest.approx(then, abs=1e-6)


@pytest.mark.usefixtures("spark")
def test_the_canary_goes_on_with_its_evidence(held, settings):
    run = run_day(settings, held.shop, DAYS[3]).run()
    assert run.plan.start == "Went on from version 1."
    assert_each_row_is_learnt_once(run, held.folder / "logs")
    assert recent_quality(run.workspace)[-1].readout.looks == 2
    assert challenger_of(run.workspace).hold.challengers == [2, 3, 4]
