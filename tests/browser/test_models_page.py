"""What the Models page shows, and what its buttons ask of Airflow. tests/stack has a scheduler carry that out."""

import re
from datetime import UTC, datetime, timedelta

import pytest
from selenium.webdriver import ActionChains, Keys

from freshrank.lifecycle.quarantine import Decision
from freshrank.operations.alerts import Alert
from freshrank.operations.incidents import Incident, Incidents
from freshrank.operations.window import announce_wait
from freshrank.state.journal import Event
from freshrank.state.quarantine import Quarantine
from freshrank.state.releases import PENDING, PendingRelease, ReleaseLog
from freshrank.state.tables import releases
from tests.browser.histories import YESTERDAY
from tests.receivers import Pager, serving
from tests.waiting import until

pytestmark = pytest.mark.browser
BACKGROUNDS = {"light": "rgb(255, 255, 255)", "dark": "rgb(11, 15, 28)"}
MARKUP = "<img src=x onerror=alert(1)> {{ 7 * 7 }}"
POST = """
const [url, options, done] = arguments;
fetch(url, {method: "POST", credentials: "include", ...options})
  .then(reply => done(reply.status), () => done("blocked"));
"""
AS_JSON = {"Content-Type": "application/json", "X-Requested-With": "freshrank"}
ROLLBACK = '{"logical_date": null, "conf": {"reason": "forged"}}'


def report(site, history, kind, cause, day=YESTERDAY, **more):
    incidents = Incidents.of(site.settings, history.name)
    incidents.report(Alert(kind=kind, day=day, stage="train", cause=cause, **more))
    return incidents


def test_the_list_puts_what_is_wrong_first_and_survives_a_damaged_pipeline(site, admin):
    site.damaged.workspace.database.update(releases, body="damage")
    report(site, site.troubled, "late-logs", "They are late, with 4 h left.")
    report(site, site.troubled, "failure", f"It broke on {MARKUP}.")
    admin.open_in_airflow()
    damaged, troubled, careful, old, _ = (" ".join(text.split()) for text in admin.texts(".models > li"))
    assert "cannot be read" in damaged
    assert f"Failure, {YESTERDAY}" in troubled
    assert "Version 4 is held. Its DAG is paused." in careful
    assert old.startswith(f"old Version 1000 is live, of {YESTERDAY} Its logs ended")
    assert re.search(r"ago AUC 0\.7\d\d on its holdout Nothing is wrong\.$", old)
    admin.press("damaged")
    admin.sees("Restore it from a backup")


def test_a_banner_has_its_time_and_the_latest_cause_and_goes_without_a_reload(site, admin):
    admin.open("troubled")
    (banner,) = admin.texts(".incident")  # The page has outdated the warning.
    assert MARKUP in banner
    assert re.search(r"Opened \d{4}-\d\d-\d\d \d\d:\d\d UTC, .* ago", banner)
    incidents = report(site, site.troubled, "failure", "It broke otherwise.")
    report(site, site.troubled, "window-missed", "The window has ended too.")
    admin.press("Acknowledge")
    assert "It broke otherwise. Opened" in admin.sees("Acknowledged by admin")
    incidents.resolve(lambda _: True, "Mended.")
    admin.sees("Resolved incidents")
    assert admin.texts(".incident") == []


def test_a_failed_override_is_over_once_it_is_acknowledged(site, admin):
    incidents = report(site, site.young, "task-failed", "Nothing was changed.", dag="override_young")
    admin.open("young")
    admin.press("Acknowledge")
    admin.sees("acknowledged by admin")
    assert incidents.unresolved() == []


def test_a_rollback_shows_what_will_happen_and_can_be_asked_for_by_keyboard_alone(site, admin):
    def tab_to(text):
        for _ in range(12):
            ActionChains(admin.driver).send_keys(Keys.TAB).perform()
            if admin.driver.switch_to.active_element.text == text:
                return ActionChains(admin.driver).send_keys(Keys.ENTER).perform()
        pytest.fail(f"The keyboard does not reach {text}")

    days = site.troubled.days
    admin.open("troubled")
    tab_to("Roll back")
    admin.sees(f"Version 5, of {days[4]}, goes live in place of version 6, of {days[5]}.")
    tab_to(f"version 4, of {days[3]}")
    text = admin.sees("marked as rolled back: 5, 6.")
    assert f"leave out the logs of {days[4]}, {days[5]}," in text
    assert site.asked("override_troubled") == []
    ActionChains(admin.driver).send_keys("clicks fell", Keys.ENTER).perform()
    admin.sees("An override is under way: rollback, which admin asked for")
    (run,) = site.asked("override_troubled")
    assert run["conf"] == {
        "action": "rollback",
        "version": 4,
        "if_live": 6,
        "keep_days": False,
        "reason": "clicks fell",
    }
    site.troubled.override("rollback", 4, MARKUP)
    assert [each.day for each in Quarantine(site.troubled.workspace).pending()] == days[4:]


def test_the_timeline_marks_the_live_version_and_has_overrides_quarantines_and_refreshes(site, admin):
    history, workspace = site.troubled, site.troubled.workspace
    Quarantine(workspace).record(Decision(day=history.days[0], action="exclude", by="bob", reason="bots"))
    for _ in range(3):
        Event(kind="refresh", title="Version 4 was refreshed").record(workspace)
    Event(kind="experiment", title="compare, a week", detail="wide wins.", mlflow_page="/runs/b").record(workspace)
    history.override("promote", 2, "it is small")
    workspace.documents.put(PENDING, PendingRelease(change=ReleaseLog(workspace).live))
    admin.open("troubled")
    assert "Compare, a week. wide wins." in admin.sees("A change to version 2 was cut short")
    assert admin.find("//a[contains(@href, '#/runs/b/artifacts/report.html?')]").text == "Report"
    workspace.documents.delete(PendingRelease, PENDING)
    assert admin.texts(".badge") == [
        *("override", "experiment", "refresh", "quarantine", "override"),
        *["rolled back"] * 4,
        *("live", "was live"),
    ]
    entries = [" ".join(text.split()) for text in admin.texts(".timeline li")]
    assert "Promoted version 2 by ann it is small" in entries[0]
    assert "Version 4 was refreshed 3 times" in entries[2]
    assert f"Excluded {history.days[0]} by bob bots" in entries[3]
    assert MARKUP in entries[4]
    assert admin.texts(".worth li > :first-child") == ["item", "user", "<b>tags</b>", "price"]


def test_a_damaged_old_record_leaves_the_buttons(site, admin):
    site.careful.workspace.documents.put_json("incident", "closed/1", "")
    admin.open("careful")
    admin.sees("Part of this page is missing. The incident closed/1 of careful")
    site.careful.workspace.documents.delete(Incident, "closed/1")
    assert admin.texts("a.button") == ["Roll back", "Approve", "Reject"]


def test_each_verdict_opens_with_a_sentence_without_figures_and_links_to_its_report(admin):
    admin.open("old")
    verdicts = admin.texts(".timeline li p:last-child")
    assert len(verdicts) == 20
    assert all(re.match(r"The model [a-z ,]+\. ", verdict) for verdict in verdicts)
    assert "/report.html?" in admin.find("//ol[@class='timeline']//a[.='Report']").get_attribute("href")
    admin.press("Older entries")
    admin.sees("The timeline of old")
    assert admin.texts(".timeline strong")[0].startswith("Version 980,")


@pytest.mark.parametrize(
    ("name", "button", "effect", "conf"),
    [
        ("careful", "Approve", "Callers fail unless they send `age`.", {"action": "approve", "version": 4}),
        ("careful", "Reject", "Version 4 is taken off the servers.", {"action": "reject", "version": 4}),
        ("troubled", "Readmit", "was rolled back", {"action": "readmit", "day": YESTERDAY}),
    ],
)
def test_a_button_previews_and_then_asks_airflow_in_the_users_name(site, admin, name, button, effect, conf):
    admin.open(name)
    admin.press(button)
    admin.sees(effect)
    admin.confirm(MARKUP)
    run = site.asked(f"override_{name}")[-1]
    assert (run["conf"], run["triggering_user_name"]) == (conf | {"reason": MARKUP}, "admin")


@pytest.mark.parametrize(
    ("query", "refusal"),
    [
        ("old&action=rollback&version=1000", "Version 1000 is live already"),
        ("young&action=rollback", "a version that was live before"),
        ("careful&action=approve&version=3", "Version 3 is not held. Version 4 is."),
        ("careful&action=learn&day=2026-01-05", "is paused, so its runs would only queue"),
        ("old&action=learn&day=2026-22-12", "'2026-22-12' is not a day. Write it as YYYY-MM-DD"),
        ("old&action=learn&day=1026-01-01&to=2026-01-01", "Check the dates"),
        ("old&action=learn&day=2099-01-01", "has not ended yet"),
    ],
)
def test_what_would_change_nothing_is_refused_before_it_is_sent(site, admin, query, refusal):
    admin.driver.get(f"{site.url}/freshrank/preview?dag_id=retrain_{query}")
    admin.sees(refusal)
    assert admin.texts("button") == []


def learn(admin, name, first, last=""):
    admin.open(name)
    admin.find("//input[@name='day']").send_keys(first)
    admin.find("//input[@name='to']").send_keys(last + Keys.ENTER)
    text = admin.sees("What will happen")
    admin.confirm()
    return text


def test_a_backfill_takes_the_days_of_the_logs(site, admin):
    assert "3 runs learn the logs of 2026-03-01 to 2026-03-03" in learn(admin, "young", "2026-03-01", "2026-03-03")
    assert [run["logical_date"] for run in site.asked("retrain_young")] == [
        f"2026-03-0{n}T01:00:00Z" for n in (2, 3, 4)
    ]
    assert admin.texts(".card h2") == [f"The run for 2026-03-0{n} is waiting" for n in (1, 2, 3)]


def test_a_waiting_run_says_for_what_until_when_and_how_long_it_will_then_take(site, admin):
    learn(admin, "old", "2026-03-01")
    (run,), give_up = site.asked("retrain_old"), datetime.now(UTC) + timedelta(hours=5)
    announce_wait(site.old.workspace, site.old.spec, run["conf"]["day"], give_up, run["dag_run_id"])
    text = admin.sees(f"waits for the logs of 2026-03-01 until {give_up:%Y-%m-%d %H:%M} UTC")
    assert "No data file is at /logs/2026-03-01. It goes on by itself" in text
    assert "If it went on now, it would end in 4 min" in text


def forge(visitor, site, incident, **options):
    """Try an override and an acknowledgement from the page that is open, and return the statuses."""
    routes = ("api/v2/dags/override_old/dagRuns", f"freshrank/acknowledge?dag_id=retrain_old&incident={incident.id}")
    return [
        visitor.driver.execute_async_script(POST, f"{site.url}/{route}", {"body": ROLLBACK} | options)
        for route in routes
    ]


def test_a_reader_sees_everything_and_can_press_nothing(site, reader):
    (incident,) = report(site, site.old, "skew", "The scores differ.").unresolved()
    for name in ("careful", "troubled", "old"):
        reader.open(name)
        assert len(reader.texts("button:disabled")) >= 3
        assert reader.texts("button:enabled, a.button") == []
    assert forge(reader, site, incident, headers=AS_JSON) == [403, 403]
    reader.driver.get(f"{site.url}/freshrank/preview?dag_id=retrain_old&action=rollback")
    reader.sees("You may not do that")
    assert site.asked("override_old") == []


def test_another_site_can_neither_press_a_button_nor_frame_the_page(site, admin):
    """It differs only by its port, so the browser does send it the admin's cookie."""
    incidents = Incidents.of(site.settings, "old")
    (incident,) = incidents.unresolved()
    with serving(Pager(refusals=0)) as elsewhere:
        admin.driver.get(f"http://127.0.0.1:{elsewhere.server_port}/")
        assert forge(admin, site, incident, headers=AS_JSON) == ["blocked", "blocked"]
        assert forge(admin, site, incident, mode="no-cors") == [0, 0]  # They are sent, and the answers are hidden.
        untyped = POST.replace("...options", "...options, body: new Blob([options.body])")
        admin.driver.execute_async_script(
            untyped, f"{site.url}/api/v2/dags/override_old/dagRuns", {"body": ROLLBACK, "mode": "no-cors"}
        )
        framed = """const [src, done] = arguments;
            document.body.append(Object.assign(document.createElement("iframe"), {src, onload: () => done()}))"""
        admin.driver.execute_async_script(framed, f"{site.url}/freshrank/preview?dag_id=retrain_old&action=rollback")
        admin.driver.switch_to.frame(0)
        assert "Roll back" not in admin.texts("body")[0]
    assert site.asked("override_old") == []
    admin.open("old")
    assert "Acknowledged" not in admin.sees("The scores differ.")
    assert forge(admin, site, incident, headers=AS_JSON) == [200, 204]


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_each_page_follows_airflows_theme_and_fits_a_phone(site, admin, theme, tmp_path):
    """The screenshots are kept in pytest's folder."""
    admin.driver.get(site.url)
    admin.script("localStorage.theme = arguments[0]", theme)
    admin.open_in_airflow()
    pages = {name: f"pipeline?dag_id=retrain_{name}" for name in ("young", "old", "troubled", "careful")}
    pages |= {"list": "./", "preview": "preview?dag_id=retrain_old&action=rollback", "runbook": "runbook"}
    for name, address in pages.items():
        admin.script("document.body.id = 'left'; location.replace(arguments[0])", address)
        admin.find("//body[not(@id)]//h1")
        for width in (420, 1400):
            admin.resize(width, 2600 if width == 420 else 1900)
            root = "document.documentElement"
            until(lambda width=width: width - 100 < admin.script("return innerWidth") <= width)
            assert admin.script(f"return {root}.scrollWidth - {root}.clientWidth") == 0
            assert admin.script(f"return getComputedStyle({root}).backgroundColor") == BACKGROUNDS[theme]
            trains = admin.script("return [...document.querySelectorAll('.bar .train')].map(e => e.offsetWidth)")
            assert all(each > 50 for each in trains)
            assert trains or "pipeline" not in address
            admin.driver.save_screenshot(tmp_path / f"{name}-{width}.png")
    assert admin.script("return performance.getEntriesByType('resource').filter(e => !e.name.startsWith(origin))") == []
