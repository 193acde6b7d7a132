"""One night on call, in order: each test leaves the stack as the next one needs it."""

import os
import socket
import time
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime, timedelta
from urllib.parse import quote
from zoneinfo import ZoneInfo

import httpx
import psutil
import pyarrow.compute as pc
import pytest

from freshrank.clients.serving import ServingClient
from freshrank.settings import Settings
from freshrank.state.journal import attempts, work_done
from freshrank.state.runs import Run, Training
from freshrank_jobs.local.services import recorded_stack
from freshrank_jobs.local.stack import service_states
from tests.builders import shop_rows, with_column
from tests.cluster.servers import answers
from tests.stack.harness import YESTERDAY, ZONE, Shop, cron_at
from tests.terminal import Terminal
from tests.waiting import command_of, until

pytestmark = pytest.mark.stack


def processes(stack):
    (supervisor,) = recorded_stack(Settings(home=stack.home)).processes
    return supervisor.family()


def services(stack):
    return service_states(recorded_stack(Settings(home=stack.home)).control_folder)


def main_process(stack, name):
    (process,) = psutil.Process(services(stack)[name]["pid"]).children()
    return process


def test_a_taken_port_is_named_and_nothing_is_started(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        failed = Terminal(tmp_path)("up", "--airflow-port=0", f"--mlflow-port={port}", expect=1)
    assert f"Port {port} is not free" in failed.stderr
    assert "--mlflow-port" in failed.stderr
    assert Terminal(tmp_path)("down").stdout == "Nothing was up.\n"


def test_up_is_on_loopback_and_shows_earlier_runs_the_pool_and_the_broken_spec(stack):
    sockets = [each for p in processes(stack) for each in p.net_connections()]
    assert {each.laddr.ip.removeprefix("::ffff:") for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}
    assert [run["state"] for run in stack.runs(stack.feed)] == ["success"]
    assert stack.api("GET", "/pools/gpu")["slots"] == 1
    assert "broken.yaml" in stack.printed.stderr
    (error,) = until(lambda: stack.api("GET", "/importErrors")["import_errors"])
    assert "broken.yaml" in error["stack_trace"]
    (stack.home / "pipelines/broken.yaml").unlink()


@pytest.fixture(scope="module")
def growing(stack):
    """An asset starts its first day. A tiny batch makes training slow, and leaves all else quick."""
    checks, schedule = {"ignore": ["volume", "unseen", "drift"]}, {"asset": "logs", "window": "300s"}
    shop = Shop(stack.home, "growing", train={"batch_size": 4}, checks=checks, schedule=schedule)
    shop.first_day = shop.deliver(2, shop_rows(20_000))
    return shop


@contextmanager
def as_a_pipe(path):
    """Whoever reads the file hangs until the block ends, and then gets its content."""
    content, pipe = path.read_bytes(), path.with_name("pipe")
    os.mkfifo(pipe)
    pipe.replace(path)
    with os.fdopen(os.open(path, os.O_RDWR), "wb") as writer:
        try:
            yield
        finally:
            pipe.write_bytes(content)
            pipe.replace(path)
            writer.write(content)


def test_a_hang_an_exception_a_timeout_and_a_kill_each_page_once(stack):
    hung, raising, slow, killed = shops = [Shop(stack.home, name) for name in ("hung", "raising", "slow", "killed")]
    with ExitStack() as hanging:
        for shop in shops:
            shop.deliver_extracted(1)
        for shop in (hung, slow, killed):
            hanging.enter_context(as_a_pipe(next(shop.workspace.root.glob("records/*/*/manifest.json"))))
        next(raising.workspace.root.glob("records/*/*/manifest.json")).write_text('{"format": 1, "day": <b>')
        stack.schedule({hung: 50, raising: 600, slow: 600, killed: 600})

        def checking():
            return [p for p in processes(stack) if {"check", str(killed.file)} <= set(command_of(p))]

        for _ in range(2):
            (stage,) = until(checking)
            stage.parent().kill()
            until(lambda stage=stage: not command_of(stage), 30)
        until(lambda: all(stack.pager.about(shop.name) for shop in shops))
        assert stack.tasks(hung, "check")[0]["state"] == "running"
        stack.api("PATCH", hung.dag, {"is_paused": True})
        until(lambda: all(stack.runs(shop)[0]["state"] == "failed" for shop in shops[1:]))
    causes = ["50 s ended", "manifest.json is damaged", "past the task's timeout", "task was killed"]
    for shop, cause in zip(shops, causes, strict=True):
        (page,) = stack.pager.about(shop.name)
        assert page["title"] == f"{shop.name}, {YESTERDAY}: {'window missed' if shop is hung else 'failure'}"
        assert (page["type"], stack.pager.offered.count(page)) == ("failure", 2)
        assert cause in page["message"]
        assert f"Stage: check\nRun: {stack.links['Airflow']}{shop.dag}/runs/scheduled__" in page["message"]


def test_a_run_that_an_asset_starts_reads_its_day_and_tells_other_dags_and_nobody_else(stack, growing):
    """It runs alone, because the next test sizes its day by this run's speed."""
    stack.switch_on(growing)
    stack.announce("logs", growing.first_day)
    until(lambda: [run for run in stack.runs(growing) if run["state"] in ("success", "failed")])
    assert [(run["run_type"], run["state"]) for run in stack.runs(growing)] == [("asset_triggered", "success")]
    assert [event["day"] for event in stack.events("freshrank/growing/features")] == [growing.first_day]
    assert stack.events("freshrank/growing/model") == [{"day": growing.first_day, "version": 1, "action": "release"}]
    assert not stack.pager.about("growing")


def test_a_day_too_big_for_its_window_warns_early_goes_before_the_backfill_and_is_gated_in_time(stack, growing):
    (first,) = growing.ended()
    speed = Run(growing.workspace, first.run).require(Training).rows_per_second
    later = sum(first.seconds[stage] for stage in ("evaluate", "gate", "register", "deploy"))
    for_training = 1.2 * (first.seconds["train"] + later) + 70
    rows = shop_rows(int(8 * for_training * speed), seed=1)
    growing.deliver(1, with_column(rows, "item", pc.binary_join_element_wise(rows["item"], "new", "")))

    stack.gpus(0)
    stack.api("PATCH", stack.feed.dag, {"is_paused": False})
    span = {"from_date": f"{stack.days[1]}T00:00:00{_offset()}", "to_date": f"{stack.days[5]}T23:00:00{_offset()}"}
    stack.api("POST", "/backfills", {"dag_id": "retrain_feed", "run_backwards": True, **span})
    until(lambda: [task["state"] for task in stack.tasks(stack.feed, "train")].count("scheduled") == 5)
    window = round(for_training + 70)
    due = stack.schedule({growing: window}) + timedelta(seconds=window)
    until(lambda: any(task["state"] == "scheduled" for task in stack.tasks(growing, "train")))
    (warning,) = stack.pager.about("growing")
    assert (warning["type"], warning["title"]) == ("warning", f"growing, {YESTERDAY}: window at risk")
    assert "Stage: extract" in warning["message"]

    stack.gpus(1)
    until(lambda: attempts(growing.workspace, YESTERDAY)[-1].stage == "train")
    stack.gpus(0)
    assert [task["state"] for task in stack.tasks(stack.feed, "train")].count("scheduled") == 5
    (run,) = until(lambda: growing.ended()[1:], window + 300)
    until(lambda: stack.runs(growing)[-1]["state"] == "success")
    spare = (due - datetime.fromisoformat(stack.runs(growing)[-1]["end_date"])).total_seconds()
    left = (due - work_done(growing.workspace, YESTERDAY, run.run)["train"].started).total_seconds()
    speed = Run(growing.workspace, run.run).require(Training).rows_per_second
    needed = (run.rows.trained + run.rows.left_out) / speed
    print(f"All rows needed {needed:.0f} s, with {left:.0f} s left.")
    print(f"{run.rows}. It was live with {spare:.0f} s to spare.")
    assert (run.outcome, spare > 0) == ("promoted", True)
    assert needed > 3 * left
    assert run.rows.left_out > 2 * run.rows.trained > 0
    assert [alert["type"] for alert in stack.pager.about("growing")] == ["warning", "success"]
    stack.last_deadline = due


def _offset():
    return datetime.now(ZoneInfo(ZONE)).isoformat()[-6:]


def test_a_backfill_under_a_newer_model_records_five_runs_and_neither_goes_live_nor_pages(stack):
    stack.gpus(1)
    until(lambda: all(run["state"] in ("success", "failed") for run in stack.runs(stack.feed)), 600)
    status = stack.freshrank.status(stack.feed.file)
    assert sorted((run["day"], run["outcome"]) for run in status["runs"][1:]) == [
        (d, "archived") for d in stack.days[:5]
    ]
    assert status["live"]["version"] == ServingClient(stack.links["Serving"], "feed").answering() == 1
    assert len(stack.events("freshrank/feed/model")) == 1
    assert not stack.pager.about("feed")


def test_run_goes_through_the_scheduler_when_that_has_the_dag(stack):
    stack.freshrank("run", stack.feed.file, f"--day={stack.days[-1]}")
    assert stack.runs(stack.feed)[-1]["triggered_by"] == "rest_api"


def test_check_tries_the_pool_and_the_connection_of_the_airflow_that_is_here(stack):
    here = {"AIRFLOW_HOME": str(stack.home / "airflow"), "FRESHRANK_AIRFLOW_URL": stack.links["Airflow"]}
    stack.gpus(0)
    said = stack.freshrank("check", stack.feed.file, expect=1, **here).stdout
    stack.gpus(1)
    assert "the pool has 0. Run: airflow pools set gpu 1" in said
    assert "Airflow has no connection 'freshrank_spark'" in said
    stack.api("POST", "/connections", {"connection_id": "freshrank_spark", "conn_type": "spark", "host": "local[*]"})
    path = f"{stack.freshrank.program.parent}:{os.environ['PATH']}"
    assert "submits to local[*], with Spark 4" in stack.freshrank("check", stack.feed.file, PATH=path, **here).stdout


def test_the_form_rolls_back_and_warns(stack, growing):
    reason = "--to=1; $(touch x) {{ ds }} <script>alert(1)</script>"
    stack.api("POST", "/dags/override_growing/dagRuns", {"logical_date": None, "conf": {"reason": reason}})
    (event,) = until(lambda: stack.events("freshrank/growing/model")[2:])
    assert (event["action"], event["version"]) == ("rollback", 1)
    assert f"admin rolled back to it: {reason}" in stack.pager.about("growing")[-1]["message"]


def test_housekeeping_removes_an_abandoned_attempt(stack):
    abandoned = stack.feed.workspace.root / "records/.attempt-dead"
    abandoned.mkdir()
    os.utime(abandoned, (0, 0))
    stack.api("POST", "/dags/freshrank_housekeeping/dagRuns", {"logical_date": None})
    assert until(lambda: not abandoned.exists())


def test_the_pages_refuse_a_stranger_but_the_runbook_does_not(stack):
    with httpx.Client(base_url=f"{stack.links['Airflow']}/freshrank", trust_env=False, timeout=60) as stranger:
        assert [stranger.get(path).status_code for path in ("/", "/pipeline?dag_id=retrain_feed")] == [401, 401]
        assert '<h2 id="window-missed">' in stranger.get("/runbook").text


def test_the_models_page_tells_of_the_night_and_a_task_links_to_its_report(stack, admin):
    admin.open_in_airflow("growing")
    text = admin.sees("left out, to fit the window")
    assert "<script>alert(1)</script>" in text
    assert admin.texts(".badge") == ["override", "rolled back", "live"]
    admin.open("feed")
    assert admin.texts(".badge") == ["archived"] * 5 + ["live"]

    run = quote(stack.runs(stack.feed)[1]["dag_run_id"], safe="")
    links = stack.api("GET", f"{stack.feed.dag}/dagRuns/{run}/taskInstances/deploy/links")["extra_links"]
    assert links["Report"].replace("/artifacts/report.html", "") == links["MLflow run"]
    admin.driver.get(links["Report"])
    admin.driver.switch_to.frame(admin.find("//iframe"))
    admin.sees("was archived")


def test_a_service_that_is_killed_is_started_again_on_its_port(stack):
    pages = {"mlflow": f"{stack.links['MLflow']}/health", "server": f"{stack.links['Serving']}/v1/models/feed"}
    for name, page in pages.items():
        killed = main_process(stack, name)
        family = [killed, *killed.children(recursive=True)]
        killed.kill()
        until(lambda family=family: not any(map(command_of, family)), 30)
        until(lambda page=page: answers("GET", page))
        assert main_process(stack, name) != killed


def test_a_task_that_is_due_before_the_api_server_is_up_waits_for_it(stack):
    """That is so after each start, and after the API server has died."""
    dag = "/dags/freshrank_housekeeping"
    until(lambda: stack.api("GET", dag))
    until(lambda: not stack.api("GET", f"{dag}/dagRuns?state=queued&state=running")["dag_runs"])
    scheduler, supervisor = (
        main_process(stack, "scheduler"),
        psutil.Process(services(stack)["scheduler"]["pid"]).parent(),
    )
    api_server = main_process(stack, "api-server")
    scheduler.suspend()
    stack.api("POST", f"{dag}/dagRuns", {"dag_run_id": "early", "logical_date": None})
    supervisor.suspend()
    api_server.kill()
    scheduler.resume()
    time.sleep(25)  # Left to itself, Airflow gives up within 15 s.
    supervisor.resume()
    until(lambda: answers("GET", f"{stack.links['Airflow']}/api/v2/version"))
    task = f"{dag}/dagRuns/early/taskInstances/feed"
    until(lambda: stack.api("GET", task)["state"] in ("success", "failed"))
    assert [stack.api("GET", task)[key] for key in ("state", "try_number")] == ["success", 1]


def test_the_watchdog_notices_a_paused_dag_then_a_frozen_scheduler_and_down_leaves_nothing(stack):
    assert datetime.now(UTC) > stack.last_deadline
    pages = sorted(alert["title"].partition(",")[0] for alert in stack.pager.taken if alert["type"] == "failure")
    assert pages == ["hung", "killed", "raising", "slow"]
    Shop(stack.home, "paused", schedule={"cron": cron_at(datetime.now(UTC) + timedelta(seconds=40)), "window": "1s"})
    stack.freshrank("watchdog", expect=1)
    assert stack.pager.titles("paused") == []  # It did not exist at yesterday's time.
    until(lambda: stack.freshrank("watchdog", expect=1) and stack.pager.titles("paused"), pause=5)
    assert stack.pager.titles("paused") == [f"paused, {YESTERDAY}: not started"]

    everything = processes(stack)
    main_process(stack, "scheduler").suspend()
    until(lambda: "not healthy: scheduler" in stack.freshrank("watchdog", expect=1).stdout)
    assert stack.pager.taken[-1]["title"].endswith("airflow down")
    assert stack.freshrank("down").stdout == "Stopped.\n"
    assert not [process for process in everything if command_of(process) and process.is_running()]
