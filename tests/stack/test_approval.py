"""Held versions under the real scheduler, answered through Airflow's own approval form."""

from urllib.parse import quote

import pytest

from tests.stack.harness import Shop
from tests.waiting import until

pytestmark = pytest.mark.stack


def test_a_hold_is_a_green_run_that_pages_nobody_and_the_form_decides(stack):
    shop = Shop(stack.home, "careful", release={"mode": "approve"}, schedule={"asset": "careful logs"})
    shop.deliver_extracted(2)
    stack.switch_on(shop)
    until(lambda: stack.api("GET", "/dags/approve_careful"))

    def questions():
        return stack.api("GET", "/dags/approve_careful/dagRuns/~/hitlDetails?order_by=created_at")["hitl_details"]

    def hold(day, count):
        stack.announce("careful logs", day)
        until(lambda: len(questions()) == count)
        until(lambda: [run["state"] for run in stack.runs(shop)] == ["success"] * count)
        return questions()[-1]

    def answer(question, option):
        run = f"/dags/approve_careful/dagRuns/{quote(question['task_instance']['dag_run_id'], safe='')}"
        until(lambda: stack.api("GET", f"{run}/taskInstances/ask")["state"] == "awaiting_input")
        content = {"chosen_options": [option], "params_input": {"reason": "it reads well"}}
        stack.api("PATCH", f"{run}/taskInstances/ask/-1/hitlDetails", content)
        return until(lambda: (state := stack.api("GET", run)["state"]) in ("success", "failed") and state)

    first = hold(next(shop.logs.iterdir()).name, 1)
    second = hold(shop.deliver_extracted(1), 2)  # The first question is still open.
    assert second["subject"].startswith("May version 2 of careful")
    assert stack.freshrank.status(shop.file)["held"]["version"] == 2
    assert "failure" not in {message["type"] for message in stack.pager.about("careful")}

    assert answer(first, "Approve") == "failed"
    assert stack.freshrank.status(shop.file)["live"] is None
    assert answer(second, "Approve") == "success"
    status = stack.freshrank.status(shop.file)
    assert (status["live"]["version"], "held" in status) == (2, False)
    assert [(each["action"], each["by"], each["reason"]) for each in status["overrides"]] == [
        ("approve", "admin", "it reads well")
    ]
    assert [event["action"] for event in stack.events("freshrank/careful/model")] == ["approve"]
