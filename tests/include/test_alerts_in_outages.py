"""A page goes out, once, when freshrank's own disk or database is broken."""

import re
import socket
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import httpx
import pytest
import sqlalchemy as sa
from prometheus_client.parser import text_string_to_metric_families
from sqlalchemy import orm

from freshrank.errors import FreshrankError, error_summary
from freshrank.evaluation.live_quality import LiveQuality, Skew
from freshrank.operations.alerts import Alert
from freshrank.operations.incidents import Incident, Incidents
from freshrank.operations.watchdog import GAUGES, watch
from freshrank.settings import Settings
from freshrank.state.workspace import open_workspace
from freshrank_jobs.cli.watchdog import watch_once
from tests.builders import DAY, described_run, go_live, make_spec
from tests.terminal import Terminal

ALERT, NOW = Alert(kind="failure", day=DAY, stage="train", cause="It broke."), datetime(2026, 3, 11, tzinfo=UTC)
SPEC = make_spec(schedule={"asset": "logs"})
FULL_DISK = """
import contextlib, pathlib, sys
from freshrank.operations.incidents import Incidents
from freshrank.operations.alerts import Alert
from freshrank.settings import Settings
home = pathlib.Path(sys.argv[1])
incidents = Incidents.of(Settings(home=home, alerts=sys.argv[2]), "shop")
def report(*kinds):
    for kind in kinds:
        incidents.report(Alert(kind=kind, day="2026-03-10", stage="train", cause="No space left."))
report("skew")
with contextlib.suppress(OSError):
    (home / "filler").write_bytes(bytes(8 << 20))
report("skew", "failure", "failure")
assert [each.alert.kind for each in incidents.unresolved()] == ["skew"]  # So the disk was really full.
incidents.resolve(lambda each: each.alert.kind == "skew", "Mended.")
(home / "filler").unlink()
report("failure")
incidents.resolve(lambda each: True, "Mended.")
"""


def test_on_a_full_disk_each_alert_goes_out_once_and_is_resolved_afterwards(tmp_path, pager):
    mounted = 'mount -t tmpfs tmpfs /dev/shm && mount -t tmpfs -o size=4m tmpfs "$0" && exec "$@"'
    apart = ["unshare", "--map-root-user", "--mount", "sh", "-c", mounted, tmp_path]
    subprocess.run([*apart, sys.executable, "-c", FULL_DISK, tmp_path, pager.url], check=True)
    skew, failure = f"shop, {DAY}: skew", f"shop, {DAY}: failure"
    assert pager.titles() == [skew, failure, f"Resolved: {skew}", f"Resolved: {failure}"]
    assert pager.taken[3]["incident"] == pager.taken[1]["incident"]


def test_the_watchdog_pages_once_for_a_database_that_is_down_though_the_specs_are_in_it(tmp_path, pager, monkeypatch):
    monkeypatch.setattr("freshrank_jobs.cli.watchdog.airflow_problem", lambda url: None)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"postgresql://127.0.0.1:{deaf.getsockname()[1]}/state"
        settings = Settings(home=tmp_path, database_url=url, alerts=pager.url, airflow_url="https://airflow.example")
        assert [watch_once(settings) for _ in range(3)] == [1, 1, 1]
    (page,) = pager.taken
    assert page["title"].endswith("state down")
    assert "Connection refused" in page["message"]


def test_the_page_for_a_broken_database_is_resolved_when_it_works_again(paging, pager):
    open_workspace(paging, "shop")
    sound = (file := paging.storage / "state.db").read_bytes()
    file.write_bytes(b"damage" * 1000)
    watch(paging, [SPEC], [], None, NOW)
    file.write_bytes(sound)
    assert watch(paging, [SPEC], [], None, NOW).problems == []
    assert pager.titles() == ["shop, 2026-03-11: state down", "Resolved: shop, 2026-03-11: state down"]


def test_a_damaged_incident_silences_nothing(paging, pager):
    open_workspace(paging, "shop").documents.put_json(Incident.KIND, "open/1", "")
    for _ in range(2):
        Incidents.of(paging, "shop").report(ALERT)
    assert len(watch(paging, [SPEC], [], None, NOW).problems) == 1
    assert pager.titles() == [f"shop, {DAY}: failure"]


def test_with_nowhere_to_record_it_an_alert_is_repeated_under_one_key(paging, pager, monkeypatch):
    monkeypatch.setattr("freshrank.operations.incidents.MEMORY", Path("/proc"))
    paging.home.write_text("A file is in the way.")
    for _ in range(2):
        Incidents.of(paging, "shop").report(ALERT)
    assert pager.taken[0]["incident"] == pager.taken[1]["incident"]


def with_a_spec(settings):
    settings.pipelines.mkdir(parents=True)
    (settings.pipelines / "shop.yaml").write_text(SPEC.model_dump_json(exclude_defaults=True))
    return open_workspace(settings, "shop")


def test_the_heartbeat_stops_when_alerts_cannot_be_delivered(tmp_path, pager, monkeypatch):
    monkeypatch.setattr("freshrank_jobs.cli.watchdog.airflow_problem", lambda url: None)
    with_a_spec(settings := Settings(home=tmp_path, alerts=pager.url, heartbeat_url=f"http{pager.url[4:]}/s3cret"))
    assert watch_once(settings, "https://airflow.example") == 0
    pager.refusals = 100
    Incidents.of(settings, "shop").report(ALERT)
    with pytest.raises(FreshrankError, match="not delivered"):
        watch_once(settings, "https://airflow.example")
    assert pager.fetched == ["/hook/s3cret"]


def test_a_watchdog_that_keeps_running_serves_metrics(paging, pager):
    workspace = with_a_spec(paging)
    described_run(workspace, DAY, seconds={"train": 95})
    go_live(workspace, DAY, 7)
    skew = Skew(version=7, rows=100, differing=25, logged_mean=0.1, recomputed_mean=0.1)
    workspace.documents.put(DAY, LiveQuality(day=DAY, revision="r", version=7, scores=None, skews=[skew]))
    Incidents.of(paging, "shop").report(ALERT)
    command = [Terminal.program, "watchdog", "--listen=127.0.0.1:0", f"--probe=http://127.0.0.1:{pager.server_port}"]
    with subprocess.Popen(command, env=Terminal(paging.home).environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            text = httpx.get(re.search(r"http\S+metrics", process.stderr.readline())[0], trust_env=False).text
        finally:
            process.terminate()
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    found = {(each.name, *(v for k, v in each.labels.items() if k != "pipeline")): each.value for each in samples}
    assert found["freshrank_live_version",] == 7
    assert found["freshrank_live_logs_timestamp_seconds",] == NOW.timestamp()
    assert found["freshrank_stage_duration_seconds", "train"] == 95
    assert found["freshrank_live_quality", "skew"] == 0.25
    assert found["freshrank_open_incidents", "failure"] == 1
    page = (Path(__file__).parents[2] / "docs/alerts.md").read_text()
    assert set(re.findall(r"^\| `freshrank_(\w+)`", page, re.MULTILINE)) == set(GAUGES)


def test_a_full_disk_under_mlflows_database_is_named_and_not_sqlalchemys_aside():
    class Base(orm.DeclarativeBase):
        pass

    class Row(Base):
        __tablename__ = "rows"
        text: orm.Mapped[str] = orm.mapped_column(primary_key=True)

    Base.metadata.create_all(engine := sa.create_engine("sqlite://"))
    with orm.Session(engine) as session:
        session.execute(sa.text("PRAGMA max_page_count = 3"))
        session.add(Row(text="x" * 100_000))
        with pytest.raises(sa.exc.OperationalError, match="autoflush") as caught:
            session.query(Row).all()
    assert error_summary(caught.value) == "(sqlite3.OperationalError) database or disk is full"
