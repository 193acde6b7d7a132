"""`freshrank demo` simulates a feed's logs, retrains on three days of them, and ranks some posts by their ids."""

import json
import shlex
import shutil
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from freshrank.clients.serving import ServingClient
from freshrank.periods import Period, periods_between, shifted
from freshrank.records.interface import RANK
from freshrank.settings import Settings
from freshrank.spec.loading import load_spec
from freshrank_jobs.cli.console import progress, results
from freshrank_jobs.cli.run import run_days
from freshrank_jobs.cli.status import read_status, show_status
from freshrank_jobs.release.folder import model_server
from freshrank_jobs.simulate import Workload
from freshrank_jobs.simulate.write import SPEC_FILE, simulate

NAME = "demo"
DAYS = periods_between("2026-01-01", "2026-01-03", hourly=False)
ROWS_A_DAY = 50_000
HISTORY = """\
  counters:
    post_stats: {by: post_id, windows: [1d, 7d]}
  sequences:
    recent_topics: {by: user_id, of: topic, length: 20}
"""


def run_demo(settings: Settings) -> int:
    folder = settings.home / NAME
    spec_file, rows_file, next_day = folder / SPEC_FILE, folder / "rows.jsonl", shifted(DAYS[-1], 1)
    if not spec_file.exists():
        progress.print(f"Simulating a social feed, {ROWS_A_DAY:,} impressions a day, in {folder}")
        simulate(folder, Workload.FEED, NAME, [*DAYS, next_day], ROWS_A_DAY, seed=0, more_features=HISTORY)
    # Three rows for `predict` that no run has seen: a likely click, a middling one and an unlikely one.
    unseen = pq.read_table(folder / "logs" / f"dt={next_day}").sort_by([("p_click", "descending")])
    picked = unseen.take([ROWS_A_DAY // 100, ROWS_A_DAY // 3, ROWS_A_DAY * 9 // 10])
    rows = [json.dumps(row) for row in picked.select(["user_id", "post_id", "device", "age_minutes"]).to_pylist()]
    rows_file.write_text("".join(f"{row}\n" for row in rows), encoding="utf-8")

    with model_server(settings) as url:
        settings = settings.model_copy(update={"serving_url": url})
        exit_code = run_days(settings, spec_file, DAYS)
        results.print()
        show_status(read_status(settings, load_spec(spec_file)))
        _rank(ServingClient.each(url, NAME)[0], unseen)
    _suggest(spec_file, rows_file, next_day)
    return exit_code


def _rank(server: ServingClient, unseen: pa.Table) -> None:
    """Rank three of the posts that one reader is shown on the next day, given by falling chance of a click."""
    own = unseen.filter((pc.field("user_id") == 0) & (pc.field("device") == "ios"))
    shown = own.take([len(own) // 50, len(own) // 3, len(own) * 9 // 10]).to_pydict()
    inputs = {
        "user_id": "0",
        "device": "ios",
        "post_id": list(map(str, shown["post_id"])),
        "age_minutes": shown["age_minutes"],
    }
    results.print(
        f"\nThe server is asked to rank three posts of the next day, and looks up all else:\n{json.dumps(inputs)}"
    )
    scores = server.predict(inputs, ["click", "like"], signature=RANK)["click"]
    for post, score, truth in zip(shown["post_id"], scores, shown["p_click"], strict=True):
        results.print(f"  post {post}  served: {score:.2f}  true chance of a click: {truth:.2f}")


def _suggest(spec_file: Path, rows_file: Path, next_day: Period) -> None:
    program = "freshrank" if shutil.which("freshrank") else sys.argv[0]
    results.print("\nWhat to try next", style="bold")
    suggestions: dict[str, list[object]] = {
        "Learn one more day": ["run", spec_file, "--day", next_day],
        "See every run": ["status", spec_file],
        "See whether daily retraining pays": ["replay", spec_file, "--from", DAYS[1], "--to", next_day],
        "Score rows of your own making": ["predict", spec_file, rows_file],
        "See these runs in Airflow and MLflow, and keep the model served": ["up"],
    }
    for purpose, arguments in suggestions.items():
        results.print(f"  {purpose}:\n    {shlex.join([program, *map(str, arguments)])}")
    results.print(f"  Use your own logs: copy {spec_file}, and change its paths and columns.")
