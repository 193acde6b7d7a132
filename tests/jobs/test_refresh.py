"""One pipeline's life with an hourly refresh. The tests run in order, and each goes on from the one before."""

from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from freshrank.clients.registry import Registry
from freshrank.clients.serving import STABLE_ROUTE, UNLABELLED_ROUTE, ServingClient
from freshrank.errors import PermanentError, RefusedError
from freshrank.lifecycle.versions import version_served_as
from freshrank.operations.incidents import Incidents
from freshrank.operations.model_alerts import check_freshness
from freshrank.operations.retention import apply_retention
from freshrank.periods import periods_between
from freshrank.spec import Gate, Model, ReleasePolicy
from freshrank.spec.loading import load_spec
from freshrank.state.releases import ReleaseLog
from freshrank.state.workspace import open_workspace
from freshrank_client import Client
from freshrank_jobs.cli import main
from freshrank_jobs.cli.refresh import refresh_live
from freshrank_jobs.cli.status import read_status
from freshrank_jobs.context import Context
from freshrank_jobs.release import fleet as verification
from freshrank_jobs.release import rollout
from freshrank_jobs.release.folder import ServingFolder
from freshrank_jobs.release.overrides import approve
from freshrank_jobs.simulate import Workload
from freshrank_jobs.simulate.write import simulate
from freshrank_jobs.stages.refresh import make_snapshot, renew
from freshrank_jobs.stages.runner import run_stage
from tests.jobs.test_ranking import run_stages
from tests.waiting import until

DAYS = periods_between("2026-01-01", "2026-01-05", hourly=False)


def at(day, hour=0, minute=0):
    return datetime(2026, 1, day, hour, minute, tzinfo=UTC)


class Paper:
    def __init__(self, settings, folder, name="paper"):
        self.settings, self.folder, self.name = settings, folder, name
        spec = load_spec(simulate(folder, Workload.NEWS, name, DAYS, 20_000, 0))
        lenient = {"model": Model(embedding_dim=4, hidden=[8]), "gate": Gate(min_auc=0.5, max_miscalibration=5)}
        self.spec, self.workspace = spec.model_copy(update=lenient), open_workspace(settings, name)
        self.rows = {day: pq.read_table(self._file(day), partitioning=None) for day in DAYS}
        self.server = ServingClient(settings.serving_url, name)
        self.log_until(at(3))

    def log_until(self, moment):
        for day, rows in self.rows.items():
            own = rows.filter(pc.less(rows["shown_at"], pa.scalar(moment, rows["shown_at"].type)))
            if not len(own):
                self._file(day).unlink(missing_ok=True)
            elif not self._file(day).exists() or pq.read_metadata(self._file(day)).num_rows != len(own):
                pq.write_table(own, self._file(day))

    def run(self, day, **changes):
        return run_stages(Context(self.settings, self.spec.model_copy(update=changes), DAYS[day - 1]))

    def refresh(self, now):
        make_snapshot(Context(self.settings, self.spec), now)
        return renew(self.settings, self.spec)

    def roll_back(self, version, monkeypatch):
        monkeypatch.setattr(main, "_with_stack", lambda: self.settings)
        monkeypatch.setattr(main, "load_spec", lambda _: self.spec)
        main.rollback(self.folder, "ann", version, "clicks fell")

    def scores(self):
        inputs = {"user_id": "0", "article_id": [str(n) for n in range(150, 350)]}
        return np.array(self.server.predict(inputs, ["click"], signature="rank")["click"])

    def live(self):
        """The version on which everything must agree, and the time of its features."""
        (served,) = {self.server.answering(route) for route in (STABLE_ROUTE, UNLABELLED_ROUTE)}
        live = read_status(self.settings, self.spec).live
        assert version_served_as(served) == live.version == Registry(self.settings, self.name).champion()
        return live.version, live.features_as_of

    def loaded(self):
        entry = ServingFolder(self.settings).entry(self.name)
        assert {
            int(path.name) for path in (self.settings.serving_folder / "models" / self.name).iterdir()
        } == entry.versions
        return sorted(map(version_served_as, entry.versions))

    def _file(self, day):
        return self.folder / f"logs/dt={day}/part-00000.parquet"


@pytest.fixture(scope="module")
def paper(services, tmp_path_factory, spark):
    return Paper(services, tmp_path_factory.mktemp("paper") / "logs")


def test_with_nothing_live_there_is_nothing_to_refresh(paper):
    with pytest.raises(PermanentError, match="No model of paper is live"):
        refresh_live(paper.settings, paper.spec)


def test_a_refresh_serves_the_last_whole_hour_with_the_same_weights_and_adds_no_version(paper):
    paper.run(2)
    before = paper.scores()
    assert paper.live() == (1, at(3))
    assert not paper.refresh(at(3, 9))  # Nothing has been logged since.
    paper.log_until(at(3, 9, 40))
    assert paper.refresh(at(3, 9, 40))
    assert paper.live() == (1, at(3, 9))
    assert np.abs(paper.scores() - before).max() > 0.01
    counted = pq.read_table(f"{read_status(paper.settings, paper.spec).live.snapshot}/article_stats")
    times = paper.rows[DAYS[2]]["shown_at"].to_pylist()
    assert pc.sum(counted["impressions_1h"]).as_py() == sum(at(3, 8) <= time < at(3, 9) for time in times) > 0
    assert len(ReleaseLog(paper.workspace).newest(9)) == 1
    assert not paper.refresh(at(3, 9, 50))


def test_stale_features_page_until_a_refresh_and_an_outage_of_the_logs_empties_no_window(paper, capfd):
    def open_incidents(now):
        check_freshness(paper.settings, paper.spec, now)
        return [incident.alert.kind for incident in Incidents.of(paper.settings, "paper").unresolved()]

    assert open_incidents(at(3, 0)) == open_incidents(at(3, 11, 14)) == []
    assert open_incidents(at(3, 11, 16)) == ["stale-features"]
    refresh_live(paper.settings, paper.spec)  # By the clock, the logs ended months ago.
    assert "now has the features as of 2026-01-03 10:00 UTC" in capfd.readouterr().out
    assert open_incidents(at(3, 11, 16)) == []
    assert paper.loaded() == [1, 1]


def test_a_refresh_that_fails_its_check_or_dies_leaves_the_servers_as_they_were(paper, monkeypatch):
    paper.log_until(at(4, 2))
    before = paper.scores()
    monkeypatch.setattr(verification, "ABSOLUTE_TOLERANCE", -1)
    with pytest.raises(RefusedError, match="skew"):
        paper.refresh(at(4, 2, 5))
    assert paper.live() == (1, at(3, 10))

    def die(*_):
        raise SystemExit

    monkeypatch.undo()
    monkeypatch.setattr(verification, "await_route", die)
    monkeypatch.setattr(rollout.Rollout, "_restore", die)
    with pytest.raises(SystemExit):
        renew(paper.settings, paper.spec)
    monkeypatch.undo()
    rollout.reconcile(paper.settings, paper.spec)
    assert paper.live() == (1, at(3, 10))
    assert paper.loaded() == [1, 1]
    np.testing.assert_array_equal(paper.scores(), before)


def test_a_new_version_gets_the_newest_snapshot_at_once_and_keeps_it_when_deploy_is_run_again(paper):
    context = paper.run(3)
    assert paper.live() == (2, at(4, 2))
    run_stage("deploy", context)
    assert paper.live() == (2, at(4, 2))
    assert paper.loaded() == [1, 2, 2]


def test_a_refused_model_still_renews_the_live_ones_features(paper):
    paper.log_until(at(5))
    with pytest.raises(RefusedError):
        paper.run(4, gate=Gate(min_auc=0.99))
    assert paper.live() == (2, at(5))


def test_a_rollback_stands_when_newer_features_cannot_be_served(paper, monkeypatch, capfd):
    monkeypatch.setattr(verification, "ABSOLUTE_TOLERANCE", -1)
    paper.roll_back(None, monkeypatch)
    said = " ".join(capfd.readouterr().out.split())
    assert "Rolled back: version 1, of 2026-01-02, is live. It stays live, but newer features could not be" in said
    assert "It has the features as of 2026-01-03 00:00 UTC." in said
    assert paper.live() == (1, at(3))
    assert paper.loaded() == [1]


def test_a_rollback_serves_the_newest_snapshot_and_its_next_refresh_leaves_the_suspect_day_out(
    paper, monkeypatch, capfd
):
    before = paper.scores()
    paper.roll_back(1, monkeypatch)
    assert "It has the features as of 2026-01-05 00:00 UTC." in capfd.readouterr().out
    assert paper.live() == (1, at(5))
    assert np.abs(paper.scores() - before).max() > 0.01
    assert paper.refresh(at(5, 0, 5))
    counted = pq.read_table(f"{read_status(paper.settings, paper.spec).live.snapshot}/taste")
    assert pc.sum(counted["impressions_7d"]).as_py() == 3 * 20_000


def test_retention_keeps_only_what_the_next_run_and_refresh_need(paper):
    def stored(kind):
        return sorted(blob.name.split("/")[1][-1] for blob in paper.workspace.blobs.find(f"{kind}/*/*"))

    before = stored("snapshots")
    apply_retention(paper.settings, paper.spec, datetime.now(UTC) + timedelta(days=400))
    assert stored("events") == ["1", "2", "3", "4"]
    assert len(stored("snapshots")) < len(before)
    paper.log_until(at(5, 3))
    assert paper.refresh(at(5, 3, 5))
    assert paper.live() == (1, at(5, 3))


def test_a_day_whose_labels_the_gate_doubts_does_not_reach_the_live_features(paper):
    rows = paper.rows[DAYS[4]]
    shuffled = rows["clicked"].take(np.random.default_rng(0).permutation(len(rows)))
    paper.rows[DAYS[4]] = rows.set_column(rows.column_names.index("clicked"), "clicked", shuffled)
    paper.log_until(at(6))
    with pytest.raises(RefusedError, match="labels"):
        paper.run(5, gate=Gate(min_auc=0.6))
    assert paper.live() == (1, at(5, 3))


def test_a_rollback_takes_the_snapshot_of_the_newest_version_with_the_same_features(
    services, spark, tmp_path, monkeypatch
):
    paper = Paper(services, tmp_path / "logs", "edited_paper")
    paper.log_until(at(4))
    paper.run(1)
    paper.run(2)
    paper.run(3, segments=["article_id"])
    assert paper.live() == (3, at(4))
    paper.roll_back(1, monkeypatch)
    assert paper.live() == (1, at(3))


def test_a_challenger_is_refreshed_with_the_live_model_and_keeps_its_features_when_it_is_approved(
    services, spark, tmp_path
):
    paper = Paper(services, tmp_path / "logs", "held_paper")
    paper.run(1)
    paper.run(2, release=ReleasePolicy(mode="approve"))
    paper.log_until(at(3, 9, 40))
    with Client(services.serving_url, "held_paper", share=1, timeout=60) as client:
        asked = {"user_id": 0}, [{"article_id": n} for n in range(150, 350)]
        before = client.rank(*asked)
        assert paper.refresh(at(3, 9, 40))
        assert paper.live() == (1, at(3, 9))
        assert paper.loaded() == [1, 1, 2, 2]
        until(lambda: client.rank(*asked).scores != before.scores)  # It reads the labels again in the background.
        after = client.rank(*asked)
    assert before.version == after.version == 2
    assert np.abs(np.subtract(before.scores, after.scores)).max() > 0.01
    approve(services, paper.spec, 2, "ann", "it looks fine")
    assert (paper.live(), paper.loaded()) == ((2, at(3, 9)), [1, 2, 2])
    np.testing.assert_allclose(paper.scores(), after.scores, atol=1e-6)
