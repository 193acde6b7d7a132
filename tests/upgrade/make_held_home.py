"""Fills a home using the second release's code, which must be first on PYTHONPATH: `python make_held_home.py FOLDER`.

`paper` has counters, a sequence, a joined table and a version that waits for approval. `shop` has a counter and a
canary under way. FOLDER gets `home/`, the logs and specs, and what the release reported and served, in
`expected.json`.
"""

import json
import os
import subprocess
import sys
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from freshrank.settings import Settings
from freshrank.spec.loading import load_spec
from freshrank_client import Client
from freshrank_jobs.context import Context
from freshrank_jobs.simulate import Workload
from freshrank_jobs.simulate.write import simulate
from freshrank_jobs.stages.runner import run_stage
from tests.builders import STAGES

DAYS = [f"2026-03-0{number}" for number in range(1, 6)]
SMALL = "model: {embedding_dim: 4, hidden: [8]}\ntrain: {epochs: 1}\n"
SHOP = """\
name: shop
logs: {path: "logs/{day}.parquet", time: at, served_version: version}
labels: {click: clicked}
group: user
features:
  categorical: [user, item]
  numeric: [price]
  counters: {seen: {by: item, windows: [1d]}}
release: {mode: canary, share: 0.5}
"""
CANDIDATES = {
    "paper": (["user_id", "request_id"], [{"article_id": item} for item in range(60, 240, 20)]),
    "shop": (["user"], [{"item": item, "price": 2.5 * item} for item in range(9)]),
}


def rankings(url, name):
    """Map each version that twenty users reach to their scores. Half of them get the challenger, if there is one."""
    context, candidates = CANDIDATES[name]
    found = {}
    with Client(url, name, share=0.5, timeout=60) as client:
        for number in range(20):
            ranking = client.rank(dict.fromkeys(context, number), candidates)
            found.setdefault(str(ranking.version), {})[str(number)] = list(ranking.scores)
    return found


def write_shop_logs(folder, number, versions):
    """Even items are clicked more. Users are split evenly between the versions that served them."""
    rng = np.random.default_rng(number)
    user, item = rng.integers(0, 500, 6000), rng.integers(0, 30, 6000)
    columns = {"at": np.datetime64(DAYS[number], "ms") + np.sort(rng.integers(0, 86_400_000, 6000))}
    columns |= {"user": user, "item": item, "price": rng.lognormal(2, 1, 6000)}
    columns |= {"clicked": rng.random(6000) < np.where(item % 2, 0.1, 0.6)}
    columns["version"] = pa.array(np.array(versions)[user % len(versions)], pa.int64())
    (folder / "logs").mkdir(exist_ok=True)
    pq.write_table(pa.table(columns), folder / f"logs/{DAYS[number]}.parquet")


def run_day(settings, spec_file, day):
    context = Context(settings, load_spec(spec_file), day)
    for stage in STAGES:
        context = replace(context, source=run_stage(stage, context))
    return context


def main(folder):
    # Only the release has these, and the tests import the functions above.
    from freshrank_jobs.local.spark_session import quiet_spark
    from freshrank_jobs.release.servers import model_server
    from freshrank_jobs.stages.refreshing import make_snapshot, renew

    paper, shop = simulate(folder / "paper", Workload.NEWS, "paper", DAYS, 20_000, 0, SMALL), folder / "shop.yaml"
    shop.write_text(SHOP + SMALL)
    os.environ["FRESHRANK_HOME"] = str(folder / "home")
    with model_server(Settings()) as url:
        os.environ["FRESHRANK_SERVING_URL"] = url
        settings = Settings()
        quiet_spark(settings, 0)

        paper.write_text(paper.read_text() + "gate: {min_auc: 0.5, max_miscalibration: 5}\n")
        run_day(settings, paper, DAYS[1])
        run_day(settings, paper, DAYS[2])
        paper.write_text(paper.read_text() + "release: {mode: approve}\n")
        run_day(settings, paper, DAYS[3])
        make_snapshot(settings, load_spec(paper), datetime(2026, 3, 5, 9, 30, tzinfo=UTC))
        renew(settings, load_spec(paper))

        for number, versions in enumerate([[None], [1], [1, 2]]):
            write_shop_logs(folder, number, versions)
            run_day(settings, shop, DAYS[number])
        write_shop_logs(folder, 3, [1, 3])
        scores = {name: rankings(url, name) for name in CANDIDATES}

    command = [sys.executable, "-m", "freshrank_jobs.cli", "status", "--json"]
    specs = {"paper": paper, "shop": shop}
    status = {name: json.loads(subprocess.check_output([*command, spec])) for name, spec in specs.items()}
    (folder / "expected.json").write_text(json.dumps({"status": status, "scores": scores}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
