"""`freshrank run` from ten million logged rows to a live model, beside a script that gets as far as an AUC."""

import shutil
import subprocess
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.race import Figures, Rounds, medians, peer, race
from benchmarks.whole_runs import newest_run, timed_run
from benchmarks.workload import DAY, SPEC, Scale, with_text_ids
from freshrank.evaluation.results import CANDIDATE, Evaluation
from freshrank.settings import Settings
from freshrank.spec.logs import Logs
from freshrank.state.runs import Training
from freshrank_jobs.local.airflow import LocalAirflow
from freshrank_jobs.simulate.reference import Reference
from freshrank_models.distributed.devices import has_bfloat16

FILES = 20


def run(folder: Path, scale: Scale) -> Rounds:
    (logs := folder / DAY).mkdir()
    rows = pa.concat_tables(map(with_text_ids, Reference(0, scale.rows(10_000_000)).day(0, DAY)))
    size = -(-len(rows) // FILES)
    for part in range(FILES):
        pq.write_table(rows.slice(part * size, size).drop_columns("p_click"), logs / f"{part:02}.parquet")
    del rows
    content = SPEC.model_copy(update={"logs": Logs(path="{day}", time="shown_at")})
    (spec := folder / "spec.yaml").write_text(content.model_dump_json(exclude_defaults=True))

    def ours() -> Figures:
        shutil.rmtree(home := folder / "home", ignore_errors=True)
        LocalAirflow(Settings(home=home), spec).prepare()
        figures, done = timed_run(home, spec, DAY), newest_run(home, spec)
        return figures | {"auc": done.require(Evaluation).main[CANDIDATE].auc, "learnt": done.require(Training).rows}

    def script() -> Figures:
        command, started = peer("script", str(logs), "bfloat16" if has_bfloat16() else "float32"), time.perf_counter()
        printed = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
        return {"seconds": time.perf_counter() - started, "auc": float(printed)}

    results = race({"freshrank": ours, "the script": script}, scale.rounds)
    own, other = (figures["seconds"] for figures in medians(results).values())
    results["freshrank"]["ratio"] = [other / own]
    return results
