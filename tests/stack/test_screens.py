"""A newcomer's first day in the browser, under the real scheduler. Each test goes on from the one before."""

from datetime import UTC, datetime, timedelta
from urllib.parse import quote

import pytest
from selenium.webdriver import Keys

from freshrank.clients.serving import ServingClient
from freshrank.lifecycle.versions import version_served_as
from freshrank.periods import shifted
from freshrank.state.journal import attempts
from tests.stack.harness import YESTERDAY, Shop, cron_at
from tests.waiting import until

pytestmark = pytest.mark.stack
DAYS = [shifted(YESTERDAY, back) for back in range(-5, 1)]


@pytest.fixture(scope="module")
def shop(stack):
    """Its run of half an hour ago would be past its window."""
    schedule = {"cron": cron_at(datetime.now(UTC) - timedelta(minutes=30)), "window": "20m"}
    shop = Shop(stack.home, "new", schedule=schedule, features={"categorical": ["item"]})
    for days_ago in (6, 5):
        shop.deliver_extracted(days_ago)
    stack.reparse()
    until(lambda: stack.api("GET", shop.dag) and stack.api("GET", "/dags/override_new"))
    return shop


def learn(admin, day):
    admin.open("new")
    admin.find("//input[@name='day']").send_keys(day + Keys.ENTER)
    admin.sees(f"One run learns the logs of {day}.")
    admin.confirm()


def log_of(stack, dag, run, task):
    path = f"{dag}/dagRuns/{quote(run['dag_run_id'], safe='')}/taskInstances/{task}/logs/1"
    return str(stack.api("GET", path)["content"])


def served(stack):
    return version_served_as(ServingClient(stack.links["Serving"], "new").answering())


def overrides(stack, count):
    def ended():
        runs = stack.api("GET", "/dags/override_new/dagRuns?order_by=id")["dag_runs"]
        return all(run["state"] in ("success", "failed") for run in runs) and runs[count - 1 :] and runs

    return [run["state"] for run in until(ended)]


def test_the_first_trigger_pages_nobody_and_a_mistyped_day_fails_at_once_in_words(stack, shop, admin):
    admin.driver.get(stack.links["Airflow"] + shop.dag)
    admin.find("//button[@data-testid='trigger-dag-button']").click()
    admin.find("//input[@name='element_day']").send_keys("2026-22-12" + Keys.TAB)
    admin.sees("Learn days on the Models page")
    admin.find("//button[@data-testid='trigger-dag-submit']").click()
    ends = {"scheduled": "success", "manual": "failed"}
    until(lambda: {run["run_type"]: run["state"] for run in stack.runs(shop)} == ends)
    runs = {run["run_type"]: run for run in stack.runs(shop)}
    assert stack.tasks(shop, "wait", runs["scheduled"])[0]["state"] == "skipped"
    assert stack.tasks(shop, "wait", runs["manual"])[0]["try_number"] == 1
    assert "is not a day. Write it as YYYY-MM-DD" in log_of(stack, shop.dag, runs["manual"], "wait")


def test_a_day_without_logs_says_so_and_holds_up_no_other_and_those_take_turns(stack, shop, admin):
    learn(admin, DAYS[2])
    assert f"No data file is at {shop.logs}/{DAYS[2]}" in admin.sees(f"The run waits for the logs of {DAYS[2]} until")
    for day in DAYS[:2]:
        learn(admin, day)
    admin.sees(f"The run for {DAYS[1]} waits until the run manual__")
    admin.sees(f"Version 2, of {DAYS[1]}, is live.", 600)
    first, second = (attempts(shop.workspace, day) for day in DAYS[:2])
    assert first[-1].started < second[0].started
    shop.deliver_extracted(4)
    admin.sees("It should end in", 300)
    admin.sees(f"Version 3, of {DAYS[2]}, is live.", 600)
    assert stack.pager.about("new") == []


def test_the_verdict_is_the_same_everywhere_and_mlflow_shows_the_gain_first_and_what_is_live(stack, shop, admin):
    until(lambda: all(run["state"] != "running" for run in stack.runs(shop)))
    run = stack.freshrank.status(shop.file)["runs"][-1]
    sentence = run["reason"].partition(". ")[0]
    assert sentence.startswith("The model is")
    assert sentence in log_of(stack, shop.dag, stack.runs(shop)[2], "deploy")
    admin.open("new")
    admin.sees(sentence)
    report, versions = (
        admin.find(f"//a[.='{text}']").get_attribute("href") for text in ("Report", "Versions in MLflow")
    )
    admin.driver.get(report)
    admin.driver.switch_to.frame(admin.find("//iframe"))
    admin.sees(sentence)

    admin.driver.switch_to.default_content()
    admin.find("//main//a[.='new']").click()
    admin.sees("3 matching runs")
    admin.driver.get(versions)
    admin.find("//a[.='Version 1']")
    rows = [" ".join(row.split()) for row in admin.texts("div[role=row]")[1:]]
    assert ["live: yes" in row.replace(" :", ":") for row in rows] == [True, False, False]
    admin.script("[...document.querySelectorAll('div[role=row] input')].slice(1, 3).forEach(box => box.click())")
    admin.press("Compare")
    admin.find("//th[normalize-space()='auc']")
    table = admin.script(
        """const row = [...document.querySelectorAll("th")].find(th => th.innerText.trim() == "auc").closest("tr");
        return [...row.parentNode.rows].map(tr => [...tr.cells].map(cell => cell.innerText.trim()))"""
    )
    names = [row[0] for row in table]
    assert names.index("AUC gain over live") < names.index("Is live") < names.index("auc")
    ours = 1 + table[names.index("Is live")][1:].index("1")
    assert sorted(table[names.index("Is live")][1:]) == ["0", "1"]
    gain = float(table[names.index("AUC gain over live")][ours])
    assert gain == pytest.approx(run["auc"] - run["rival_auc"], abs=1e-3)


def test_a_rollback_to_the_live_version_fails_and_the_page_says_why(stack, admin):
    conf = {"version": 3, "reason": "I mean the other way"}
    stack.api("POST", "/dags/override_new/dagRuns", {"logical_date": None, "conf": conf})
    assert overrides(stack, 1) == ["failed"]
    admin.open("new")
    admin.sees("Nothing was changed, because version 3 is live already.")


def test_two_people_who_roll_back_at_once_go_back_one_version_and_its_day_can_be_readmitted(stack, shop, admin):
    admin.press("Roll back")
    address = admin.find("//form") and admin.driver.current_url
    admin.driver.switch_to.new_window()
    admin.driver.get(address)
    for window in admin.driver.window_handles:
        admin.driver.switch_to.window(window)
        admin.confirm("clicks fell")
    assert overrides(stack, 3) == ["failed", "success", "failed"]
    assert "Rolled back to version 2 by admin clicks fell" in admin.sees("version 3 is not live any more")
    assert served(stack) == 2

    admin.press("Readmit")
    admin.confirm("the data is sound")
    admin.sees(f"Readmitted {DAYS[2]} by admin the data is sound")
    assert "Days in quarantine" not in admin.texts("h2")


def test_the_buttons_reject_and_approve(stack, shop, admin):
    shop.edit(release={"mode": "approve"})
    for days_ago, button, result in ((3, "Reject", "Version 4 was rejected"), (2, "Approve", "Approved version 5")):
        learn(admin, shop.deliver_extracted(days_ago))
        admin.sees("is held as the challenger", 600)
        admin.press(button)
        admin.confirm("we have looked")
        admin.sees(f"{result} by admin", 300)
        assert served(stack) == (5 if button == "Approve" else 2)
    assert "failure" not in {alert["type"] for alert in stack.pager.about("new")}
