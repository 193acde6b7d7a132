"""Training from gzip records in its steady state, beside PyTorch, which is handed its arrays in memory."""

import json
import shutil
import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from subprocess import PIPE
from typing import NamedTuple

import numpy as np

from benchmarks.ours import Ours
from benchmarks.race import Figures, Rounds, medians, peer, race, with_first_auc
from benchmarks.workload import BATCH_SIZE, SEQUENCE, SPEC, Part, Scale, make_part
from freshrank.evaluation.scoreboard import auc
from freshrank.spec import Spec
from freshrank_jobs.simulate.reference import VALUES
from freshrank_models.distributed.devices import has_bfloat16


class Case(NamedTuple):
    batches: int  # of BATCH_SIZE rows
    kind: str = "wide_deep"
    sequence: int = 0
    batch_size: int = BATCH_SIZE

    def spec(self, precision: str) -> Spec:
        content = SPEC.model_dump(exclude_defaults=True)
        if self.sequence:
            content["features"]["sequences"] = {SEQUENCE: {"of": [*VALUES][-1], "length": self.sequence}}
        train = {"mixed_precision": precision == "bfloat16"}
        return Spec.model_validate(content | {"model": {"kind": self.kind}, "train": train})


CASES = {
    "Wide & Deep": Case(320),
    "DCN V2": Case(80, "dcn_v2"),
    "PLE": Case(80, "ple"),
    "a sequence of 50": Case(80, sequence=50),
    "batches of 256": Case(80, batch_size=256),
}
TABLES = ("FBGEMM", "one sparse table")


def run(folder: Path, scale: Scale) -> Rounds:
    results: Rounds = {}
    for name, case in CASES.items():
        spec = case.spec("float32")
        train = make_part(records := folder / "records", 0, scale.batches(case.batches), case.batches // 16, spec)
        holdout = make_part(records, 1, scale.batches(25), spec=spec)
        _save_arrays(records, train, holdout)
        for precision in ["float32", *["bfloat16"] * has_bfloat16()]:
            ours = Ours(records / precision, records, train.slices, holdout.slices, spec=case.spec(precision))
            with ExitStack() as peers:
                contenders = {"freshrank": with_first_auc(partial(ours.learn, case.batch_size), ours.auc)}
                for tables in TABLES:
                    contenders[tables] = peers.enter_context(_torch(records, case, precision, tables, holdout))
                rounds = race(contenders, scale.rounds)
            speed, *others = (figures["speed"] for figures in medians(rounds).values())
            rounds["freshrank"]["ratio"] = [speed / max(others)]
            results |= {f"{name}, {precision}: {who}": figures for who, figures in rounds.items()}
        shutil.rmtree(records)
    return results


def _save_arrays(folder: Path, train: Part, holdout: Part) -> None:
    logs = np.log1p(train.numbers())
    for name, part in (("train", train), ("holdout", holdout)):
        numbers = (np.log1p(part.numbers()) - logs.mean(0)) / logs.std(0)
        np.savez(folder / name, ids=part.ids(), numbers=numbers, labels=part.labels)


@contextmanager
def _torch(folder: Path, case: Case, precision: str, tables: str, holdout: Part) -> Iterator[Callable[[], Figures]]:
    model = case.spec(precision).model.model_dump() | case._asdict()
    model |= {"sizes": [*VALUES.values()], "precision": precision, "tables": tables}
    command = peer("steps", str(folder), json.dumps(model))
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True) as process:
        scores: list[float] = []

        def learn() -> Figures:
            assert process.stdout
            print(file=process.stdin, flush=True)
            answer = json.loads(process.stdout.readline())
            scores[:] = answer["scores"]
            return {"speed": answer["speed"]}

        assert process.stdout
        process.stdout.readline()  # It is ready, and takes no more of the others' time.
        yield with_first_auc(learn, lambda: auc(holdout.labels, np.array(scores)))
