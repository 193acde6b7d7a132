"""Fills a home using the released code, which must be first on PYTHONPATH: `python make_home.py FOLDER`.

FOLDER gets `home/`, the logs and specs, and `expected.json` with what the release reported and served.
"""

import json
import os
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pyarrow.parquet as pq
from freshrank.alerts.incidents import Incidents
from freshrank.alerts.messages import Trouble
from freshrank.serving_client import ServingClient
from freshrank.spec_file import load_spec
from freshrank_jobs.local.model_server import model_server
from freshrank_jobs.local.spark_session import quiet_spark
from freshrank_jobs.stages.context import Context

from freshrank.errors import RefusedError
from freshrank.settings import Settings
from freshrank_jobs.stages.runner import STAGES, run_stage
from tests.builders import shop_rows, with_column

SPEC = """\
name: NAME
logs: {path: "logs/{day}.parquet"}
labels: {click: _label_click}
features: {categorical: [user, item], numeric: [price], multi: {tags: {}}, crosses: [[user, item]]}
model: {embedding_dim: 4, hidden: [8]}
"""
REQUEST = {"user": ["1", "7", "new"], "item": ["12", "25", "18"], "tags": ["", "1|2", "3"], "price": [3.0, 9.5, 40.0]}


def freshrank(*arguments):
    return subprocess.check_output([sys.executable, "-m", "freshrank_jobs.cli", *map(str, arguments)], text=True)


def write_logs(folder):
    """A fifth of the items are new each day, so that a fresh model is clearly better than the one before."""
    (folder / "logs").mkdir()
    for number in range(1, 10):
        rows = shop_rows(4000, number)
        items = [str(int(item) + 6 * number) for item in rows["item"].to_pylist()]
        pq.write_table(with_column(rows, "item", items), folder / f"logs/2026-03-0{number}.parquet")


def run_day(settings, spec, number):
    context = Context(settings, spec, f"2026-03-0{number}")
    with suppress(RefusedError):
        for stage in STAGES:
            context = replace(context, source=run_stage(stage, context))


def main(folder):
    write_logs(folder)
    shop, news = folder / "shop.yaml", folder / "news.yaml"
    shop.write_text(SPEC.replace("NAME", "shop"))
    news.write_text(SPEC.replace("NAME", "news") + "table: {serve_as: int8}\n")
    os.environ["FRESHRANK_HOME"] = str(folder / "home")
    spec, scores = load_spec(shop), {"shop": {}, "news": {}}
    strict = spec.model_copy(update={"gate": spec.gate.model_copy(update={"min_auc": 0.99})})

    with model_server(Settings()) as url:
        os.environ["FRESHRANK_SERVING_URL"] = url
        settings = Settings()
        quiet_spark(settings, 0)

        def note_scores(name):
            server = ServingClient(url, name)
            scores[name][server.answering()] = server.predict(REQUEST, ["click"])["click"]

        freshrank("run", news, "--day=2026-03-02")
        note_scores("news")
        for number, version_spec in enumerate([spec, spec, strict, spec, spec], 1):
            run_day(settings, version_spec, number)
            note_scores("shop")
        freshrank("rollback", shop, "--reason=clicks fell", "--by=on-call")
        freshrank("exclude", shop, "--day=2026-03-06", "--reason=a bot storm")
        trouble = Trouble(kind="chore-failed", day="2026-03-03", stage="override_news", cause="It broke.")
        Incidents.of(settings, "news").report(trouble)

    status = {path.stem: freshrank("status", path, "--json") for path in (shop, news)}
    (folder / "expected.json").write_text(json.dumps({"status": status, "scores": scores, "request": REQUEST}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
