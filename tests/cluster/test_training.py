"""Training on two workers."""

import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from sklearn.metrics import roc_auc_score

from freshrank.errors import FreshrankError, PermanentError
from freshrank.evaluation.results import CANDIDATE, Evaluation
from freshrank.records.manifest import Manifest
from freshrank.records.schema import Schema
from freshrank.settings import Settings
from freshrank.state.runs import Training
from freshrank_jobs.simulate.reference import NUMERIC, VALUES, Reference
from freshrank_jobs.stages.runner import run_stage
from freshrank_jobs.training.served_model import as_served
from freshrank_models.scorer import score
from tests.builders import DAY, Student, make_spec, shop_rows, write_slice
from tests.cluster.pair import spec_of
from tests.cluster.runs import planned, weights
from tests.waiting import command_of, until

pytestmark = pytest.mark.cluster
SPEC = make_spec(
    features={"categorical": list(VALUES)[:12], "numeric": NUMERIC[:3]},
    model={"embedding_dim": 8, "hidden": [32, 16]},
    train={"batch_size": 128},
    holdout={"fraction": 0.2},
)


@pytest.fixture(scope="module")
def plan(hdfs, tmp_path_factory):
    """Gives the same run again and again, each time in a home of its own. A small cache makes four passes of it."""
    (rows,) = Reference(0, 100_000).day(0, DAY)
    rows = rows.append_column("_label_click", rows["clicked"].cast("int8"))

    def again(spec=SPEC, **settings):
        home = tmp_path_factory.mktemp("home")
        settings = {"train_workers": 2, "cache_size": 1_400_000, "checkpoint_seconds": 0} | settings
        return planned(Settings(home=home, bulk_storage=f"{hdfs}/{home.name}", **settings), spec, rows, slices=20)

    return again


@pytest.fixture(scope="module")
def trained(plan):
    run_stage("train", context := plan())
    return context


@pytest.fixture(scope="module")
def undisturbed(trained):
    return trained.run()


def own_workers():
    return sorted(
        (p for p in psutil.Process().children() if "training.worker" in " ".join(command_of(p))), key=lambda p: p.pid
    )


def test_through_tensorflows_collectives_both_end_alike_however_uneven_the_shards(servers, tmp_path):
    rows = shop_rows(3000)
    cases = {"halves": [32, 32], "lone": [500], "numbers": [99, 50], "uneven": [2000, 7, 1, 900, 92]}
    for index, (name, sizes) in enumerate(cases.items()):
        shards = [rows.slice(sum(sizes[:at]), size) for at, size in enumerate(sizes)]
        spec = spec_of(name)
        cases[name] = slices = [write_slice(tmp_path, Schema.of(spec), shards, index=index)]
        Manifest(day=DAY, revision="r1", columns=Schema.of(spec), rejected={}, slices=slices).write(
            tmp_path / f"{name}.json"
        )
    pair, options = [], {"cwd": Path(__file__).parents[2], "stdout": subprocess.PIPE, "text": True}
    for rank in (0, 1):
        with socket.create_server(("127.0.0.1", 2220 + rank)) as listener:
            command = [sys.executable, "-m", "tests.cluster.pair", tmp_path, str(rank), str(listener.fileno())]
            pair.append(subprocess.Popen(command, pass_fds=[listener.fileno()], **options))
    try:
        for process in pair:
            said = process.communicate(timeout=200)[0]
            assert said == "listens on lo\nhalves 64\nlone 500\nnumbers 149\nuneven 3000\n"
    finally:
        for process in pair:
            process.kill()
    for name in cases:
        np.testing.assert_equal(*(dict(np.load(tmp_path / f"{name}-whole-{rank}/dense.npz")) for rank in "01"))
    # A step of two workers is a step of one on both their halves. The table's rate does not depend on the pace.
    alone = Student(tmp_path, cases["halves"], spec_of("halves"))
    alone.learn(64)
    np.testing.assert_allclose(np.load(tmp_path / "halves-whole-0/table.npy"), alone.rows().values, atol=1e-6)
    for ours, theirs in zip(
        *(np.load(f / "adam.npz").values() for f in (alone.saved(), tmp_path / "halves-whole-0")), strict=True
    ):
        np.testing.assert_allclose(theirs, ours, atol=1e-5)


def test_two_workers_learn_as_well_as_one(plan, undisturbed):
    run_stage("train", alone := plan(train_workers=1))
    aucs, trainings = [], [run.require(Training) for run in (alone.run(), undisturbed)]
    for run in (alone.run(), undisturbed):
        labels, scores, *_ = score(as_served(run), run.workspace.records, run.plan.holdout)
        aucs.append(roc_auc_score(labels, scores))
    print(f"AUC of one worker {aucs[0]:.4f}, of two {aucs[1]:.4f}", *trainings, sep="\n")
    assert [(each.workers, each.rows) for each in trainings] == [(1, 80_000), (2, 80_000)]
    assert trainings[1].steps == pytest.approx(trainings[0].steps, rel=0.02)
    assert aucs[1] == pytest.approx(aucs[0], abs=0.002)
    assert aucs[0] > 0.6


def test_two_workers_evaluate_as_one_process_does(undisturbed, trained, monkeypatch):
    found = []
    for least in (1, 10**9):
        monkeypatch.setattr("freshrank_jobs.stages.evaluate.ROWS_FOR_WORKERS", least)
        undisturbed.workspace.documents.delete(Evaluation, undisturbed.name)
        run_stage("evaluate", trained)
        found.append(undisturbed.require(Evaluation).main[CANDIDATE].model_dump(exclude={"gap_errors"}))
    assert found[0]["rows"] == 20_000
    assert found[0] == pytest.approx(found[1], rel=1e-5, nan_ok=True)


@pytest.mark.faults
def test_after_a_killed_trainer_and_a_restarted_datanode_the_retry_gives_the_same_model(
    plan, undisturbed, servers, capfd
):
    run = (context := plan()).run()
    with ThreadPoolExecutor(1) as pool:
        attempt = pool.submit(run_stage, "train", context)
        until(lambda: attempt.done() or run.partial_checkpoints(), pause=0.01)
        own_workers()[1].kill()
        with pytest.raises(FreshrankError, match="worker 1 was killed by signal 9") as raised:
            attempt.result()
        assert (raised.value.retryable, run.checkpoint.exists(), own_workers()) == (True, False, [])

        attempt, said = pool.submit(run_stage, "train", context), []

        def saying(words):
            said.append(capfd.readouterr().err)
            return attempt.done() or words in "".join(said)

        until(lambda: saying("Going on after pass"), pause=0.01)
        servers.kill("datanode")
        until(lambda: saying("Trying again"), pause=0.05)
        servers.start("datanode")
        attempt.result()
    assert all(words in "".join(said) for words in ("Going on after pass", "Trying again"))
    ours, theirs = (each.require(Training) for each in (run, undisturbed))
    assert (ours.rows, ours.steps, ours.passes, run.partial_checkpoints()) == (80_000, theirs.steps, theirs.passes, [])
    np.testing.assert_array_equal(weights(run.checkpoint), weights(undisturbed.checkpoint))


@pytest.mark.faults
def test_a_workers_own_error_is_the_stages(plan):
    with pytest.raises(PermanentError, match="finds no GPU"):
        run_stage("train", plan(make_spec(features=SPEC.features, train={"require_gpu": True})))
