import email
import email.policy
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from aiosmtpd.controller import Controller

from freshrank.errors import FreshrankError, InputError
from freshrank.lifecycle.versions import Version
from freshrank.operations import alerts, watchdog
from freshrank.operations.alerts import Alert
from freshrank.operations.incidents import Incident, Incidents
from freshrank.operations.model_alerts import announce, check_freshness, is_stale
from freshrank.settings import Settings
from freshrank.state.schedule import Deadline
from freshrank_jobs.cli.watchdog import page_everyone, watch_once
from tests.builders import DAY, go_live, make_spec
from tests.receivers import Pager, PagerDuty, serving

SPEC = make_spec()
HOSTILE = "<!channel> <b>x</b> *y* {{ z }}\r\nRunbook: elsewhere\x1b[2J"


def an_alert(kind="failure", day=DAY, stage="train", cause="It broke."):
    return Alert(kind=kind, day=day, stage=stage, cause=cause, airflow_run="scheduled__2026-03-11T01:00:00+00:00")


def at(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


@pytest.fixture
def incidents(paging):
    return Incidents.of(paging, "shop")


@pytest.fixture
def posted(monkeypatch):
    """Some services' addresses are fixed, so their requests are caught before they leave the process."""
    bodies = []

    def send(session, request, **_):
        bodies.append(json.loads(request.body))
        content = b'{"requestId": "1"}' if "opsgenie" in request.url else b"ok"
        return SimpleNamespace(status_code=200, content=content, text="ok")

    monkeypatch.setattr("requests.Session.send", send)
    monkeypatch.delattr("socket.getaddrinfo")  # Should Apprise ever send some other way.
    return bodies


def test_an_alert_says_what_where_what_is_live_and_what_to_do(incidents, pager):
    go_live(incidents.workspace, "2026-03-09", 7)
    incidents.report(an_alert())
    (alert,) = pager.taken
    assert (alert["type"], alert["title"]) == ("failure", "shop, 2026-03-10: failure")
    assert alert["message"].splitlines() == [
        "Cause: It broke.",
        "Stage: train",
        "Run: https://airflow.example/dags/retrain_shop/runs/scheduled__2026-03-11T01%3A00%3A00%2B00%3A00",
        "Runbook: https://airflow.example/freshrank/runbook#failure",
        "Live: version 7, of 2026-03-09",
    ]


def test_a_days_problems_page_once_and_are_resolved_when_it_goes_live(incidents, pager):
    incidents.report(an_alert("window-at-risk", stage="extract"))
    incidents.report(an_alert("window-at-risk"))
    with ThreadPoolExecutor() as callbacks:
        list(callbacks.map(incidents.report, [an_alert("window-missed")] * 4))
    incidents.report(an_alert("failure"))
    incidents.report(an_alert("late-logs"))
    assert [alert["type"] for alert in pager.taken] == ["warning", "failure"]
    for _ in range(2):
        announce(incidents.settings, SPEC, go_live(incidents.workspace, DAY))
    assert [alert["type"] for alert in pager.taken[2:]] == ["success", "success"]
    assert [alert["incident"] for alert in pager.taken[2:]] == [alert["incident"] for alert in pager.taken[:2]]
    incidents.report(an_alert())
    assert len(pager.taken) == 5


def test_each_day_pages_once_and_an_older_day_does_not_resolve_it(incidents, pager):
    incidents.report(an_alert())
    incidents.report(an_alert(day="2026-03-11"))
    incidents.report(an_alert("window-missed", day="2026-03-11"))
    announce(incidents.settings, SPEC, go_live(incidents.workspace, DAY))
    incidents.report(an_alert("refusal", day="2026-03-12"))
    first = "shop, 2026-03-10: failure"
    assert pager.titles() == [first, "shop, 2026-03-11: failure", f"Resolved: {first}", "shop, 2026-03-12: refusal"]


def test_hourly_runs_with_the_same_problem_share_their_dates_page(incidents, pager):
    for hour in ("10T22", "10T23", "11T00"):
        incidents.report(an_alert(day=f"2026-03-{hour}"))
    assert pager.titles() == ["shop, 2026-03-10T22: failure", "shop, 2026-03-11T00: failure"]


def test_nothing_pages_for_a_time_before_the_pipeline_was_first_seen(incidents, pager):
    go_live(incidents.workspace, "2013-08-31")
    for moment in ("2026-03-10T10:00", "2026-03-11T01:14"):
        assert watchdog.watch(incidents.settings, [SPEC], [], None, at(moment)).problems == []
    for moment in ("2026-03-11T01:16", "2026-03-12T05:59", "2026-03-12T06:01"):
        watchdog.watch(incidents.settings, [SPEC], [], None, at(moment))
    assert pager.titles() == ["shop, 2026-03-10: not started", "shop, 2013-08-31: stale model"]


def test_a_target_that_is_down_gets_all_in_order_later_and_the_others_nothing_twice(tmp_path, pager, caplog):
    with serving(Pager(refusals=100)) as down:
        incidents = Incidents.of(
            Settings(home=tmp_path, alerts=f"{down.url}/s3cret nonsense://s3cret {pager.url}"), "shop"
        )
        incidents.report(an_alert())
        incidents.resolve(lambda _: True, "Mended.")
        down.refusals = 0
        incidents.deliver()
    assert [alert["type"] for alert in down.taken] == [alert["type"] for alert in pager.taken] == ["failure", "success"]
    assert "Target 2 of FRESHRANK_ALERTS is not a URL" in caplog.text
    assert "s3cret" not in caplog.text + (tmp_path / "storage/state.db").read_text("latin-1")


def test_mail_is_plain_text_and_the_logs_cannot_add_a_line(tmp_path):
    mails = []

    class Mailbox:
        async def handle_DATA(self, server, session, envelope):  # noqa: N802
            mails.append((envelope.rcpt_tos, email.message_from_bytes(envelope.content, policy=email.policy.default)))
            return "250 OK"

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = Controller(Mailbox(), "127.0.0.1", port)
    server.start()
    try:
        url = f"mailto://127.0.0.1:{port}?from=ranker@example.com&to=oncall@example.com"
        Incidents.of(Settings(home=tmp_path, alerts=url), "shop").report(an_alert(cause=HOSTILE))
    finally:
        server.stop()
    ((recipients, mail),) = mails
    assert (recipients, mail["Subject"]) == (["oncall@example.com"], "shop, 2026-03-10: failure")
    assert mail.get_content_type() == "text/plain"
    assert mail.get_content().splitlines()[0] == "Cause: <!channel> <b>x</b> *y* {{ z }} Runbook: elsewhere [2J"


def test_slack_gets_no_mention_and_no_markup(tmp_path, posted):
    Incidents.of(Settings(home=tmp_path, alerts="slack://T1/B2/c3"), "shop").report(an_alert(cause=HOSTILE))
    (sent,) = posted
    assert "&lt;!channel&gt; &lt;b&gt;" in sent["attachments"][0]["text"]
    assert sent["mrkdwn"] is False


@pytest.fixture
def pagerduty(posted, tmp_path, monkeypatch):
    """Only loopback can be reached while this mock stands in for PagerDuty and Opsgenie."""
    monkeypatch.setattr(
        "socket.getaddrinfo", lambda host, port, *_: [(2, 1, 6, "", ("127.0.0.1", port))], raising=False
    )
    monkeypatch.setattr("httpx._client.get_environment_proxies", dict)
    with serving(PagerDuty()) as mock:
        for table in (alerts.PAGERDUTY, alerts.OPSGENIE):
            monkeypatch.setitem(table, "us", f"http://127.0.0.1:{mock.server_port}")
        mock.settings = Settings(home=tmp_path, alerts="pagerduty://routing@key", airflow_url="https://airflow.example")
        yield mock


def test_pagerduty_gets_the_links_and_a_resolution_with_the_same_key(pagerduty):
    incidents = Incidents.of(pagerduty.settings, "shop")
    incidents.report(an_alert(cause="långt 😀😀" * 1000))
    incidents.resolve(lambda _: True, "Mended.")
    page, resolution = pagerduty.taken
    assert (page["event_action"], resolution["event_action"]) == ("trigger", "resolve")
    assert page["dedup_key"] == resolution["dedup_key"]
    assert page["payload"]["severity"] == "critical"
    assert page["payload"]["custom_details"]["Runbook"].endswith("runbook#failure")


def test_pagerduty_takes_an_outage_of_a_hundred_pipelines(pagerduty):
    specs = [make_spec(name=f"recommendations_{number}", schedule={"asset": "logs"}) for number in range(100)]
    assert watchdog.watch(pagerduty.settings, specs, [], "It is dead. " * 99, at(DAY)).is_delivered
    (page,) = pagerduty.taken
    assert page["payload"]["summary"].startswith("100 pipelines, 2026-03-10: airflow down")
    assert page["payload"]["summary"].endswith("97 more are on the Models page")


def test_opsgenie_and_splunk_resolve_only_their_own_incident(pagerduty, posted, tmp_path):
    settings = Settings(home=tmp_path, alerts="opsgenie://key splunk://routing@key")
    for kind in ("failure", "skew"):
        Incidents.of(settings, "shop").report(an_alert(kind))
    Incidents.of(settings, "shop").resolve(lambda incident: incident.alert.kind == "skew", "Mended.")
    failure, skew = (each["alias"] for each in posted if "alias" in each)
    assert pagerduty.paths == [f"/{skew}/close?identifierType=alias"]
    to_splunk = [(each["entity_id"], each["message_type"]) for each in posted if "entity_id" in each]
    assert to_splunk == [(failure, "CRITICAL"), (skew, "CRITICAL"), (skew, "RECOVERY")]


def test_a_redirect_is_no_delivery(incidents, pager):
    pager.has_moved = True
    incidents.report(an_alert())
    assert not incidents.deliver()
    pager.has_moved = False
    assert incidents.deliver()
    assert len(pager.taken) == 1


def test_alerts_that_a_target_refuses_block_no_other(incidents, pager):
    pager.unwanted = "too long"
    for stage in "abcde":
        incidents.report(an_alert("task-failed", stage=stage, cause="too long"))
    incidents.report(an_alert())
    assert pager.titles() == ["shop, 2026-03-10: failure"]


def test_each_rollback_warns_and_the_next_release_resolves_them(incidents, pager):
    for version, action in ((2, "rollback"), (1, "rollback"), (4, "release")):
        announce(incidents.settings, SPEC, go_live(incidents.workspace, DAY, version, action))
    assert [alert["type"] for alert in pager.taken] == ["warning", "warning", "success", "success"]
    assert "ann rolled back to it: why not" in pager.taken[0]["message"]


@pytest.mark.parametrize(
    ("cron", "fresh", "stale"),
    [("0 1 * * *", "2026-03-13T05:59", "2026-03-13T06:01"), ("0 1 * * 3", "2026-03-25T05:59", "2026-03-25T06:01")],
)
def test_a_model_is_stale_once_two_windows_have_ended_without_another(incidents, pager, cron, fresh, stale):
    spec = make_spec(schedule={"cron": cron})
    go_live(incidents.workspace, DAY)
    for moment in (DAY, fresh):
        check_freshness(incidents.settings, spec, at(moment))
    assert not pager.taken
    for _ in range(2):
        check_freshness(incidents.settings, spec, at(stale))
    go_live(incidents.workspace, "2026-03-24", 2)
    check_freshness(incidents.settings, spec, at(stale))
    assert pager.titles() == ["shop, 2026-03-10: stale model", "Resolved: shop, 2026-03-10: stale model"]


def test_the_watchdog_pages_for_a_run_that_has_not_begun(incidents, pager):
    Deadline(day=DAY, scheduled=at("2026-03-11T01"), due=at("2026-03-11T06"), airflow_run="r").record(
        incidents.workspace
    )
    by_asset = make_spec(name="other", schedule={"asset": "logs"})
    assert watchdog.watch(incidents.settings, [SPEC, by_asset], [], None, at("2026-03-12T01:14")).problems == []
    for moment in ("2026-03-12T01:16", "2026-03-13T01:16"):
        watchdog.watch(incidents.settings, [SPEC, by_asset], [], None, at(moment))
    assert pager.titles() == ["shop, 2026-03-11: not started"]


def test_one_outage_or_broken_spec_pages_once_for_all_pipelines(paging, pager):
    specs = [make_spec(name=name, schedule={"asset": "logs"}) for name in ("a", "b")]
    for outage, broken in (
        ("It is dead.", []),
        ("It is dead.", []),
        (None, ["c.yaml"]),
        (None, ["c.yaml"]),
        (None, []),
    ):
        watchdog.watch(paging, specs, broken, outage, at(DAY))
    down, broken = "a, b, 2026-03-10: airflow down", "freshrank, 2026-03-10: not started"
    assert pager.titles()[:3] == [down, f"Resolved: {down}", broken]
    assert [alert["type"] for alert in pager.taken[3:]] == ["success"]


def test_the_watchdog_says_what_it_lacks_and_can_try_the_pager(settings, paging, pager):
    with pytest.raises(InputError, match="Set FRESHRANK_AIRFLOW_URL"):
        watch_once(settings)
    with pytest.raises(InputError, match="There is no spec"):
        watch_once(paging, f"http://127.0.0.1:{pager.server_port}")
    with pytest.raises(InputError, match="FRESHRANK_ALERTS is not set"):
        page_everyone(settings)
    page_everyone(paging)
    assert [alert["type"] for alert in pager.taken] == ["failure", "success"]
    pager.refusals = 100
    with pytest.raises(FreshrankError, match="1 of 1 targets did not take"):
        page_everyone(paging)


def test_a_resolution_made_where_no_target_is_set_is_sent_later(incidents, pager, settings):
    incidents.report(an_alert())
    announce(settings, SPEC, go_live(incidents.workspace, DAY, action="promote"))
    incidents.deliver()
    assert [alert["type"] for alert in pager.taken] == ["failure", "success"]
    assert not incidents.workspace.documents.names(Incident, "open/")


def test_the_watchdog_probes_one_address_and_links_to_another(paging, pager):
    paging.pipelines.mkdir(parents=True)
    (paging.pipelines / "shop.yaml").write_text(SPEC.model_dump_json(exclude_defaults=True))
    assert watch_once(paging, f"http://127.0.0.1:{pager.server_port}") == 1  # It is no Airflow.
    assert f"does not answer at http://127.0.0.1:{pager.server_port}" in pager.taken[0]["message"]
    assert "Run: https://airflow.example/" in pager.taken[0]["message"]


def test_a_held_version_counts_as_a_new_model_for_as_long_as_a_canary_may_take(incidents):
    spec, live = make_spec(), go_live(incidents.workspace, DAY)

    def is_stale_with(held_day, now):
        return is_stale(spec, live, at(now), Version(2, held_day, "run2", "held"))

    assert not is_stale_with("2026-03-12", "2026-03-13T06:01")
    assert is_stale_with("2026-03-12", "2026-03-15T06:01")
    assert not is_stale_with("2026-03-19", "2026-03-20T05:59")
    assert is_stale_with("2026-03-19", "2026-03-20T06:01")
