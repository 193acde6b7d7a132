"""Training on two workers."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pyarrow as pa
import pytest
from sklearn.metrics import roc_auc_score

from freshrank.errors import FreshrankError, PermanentError
from freshrank.evaluation.results import CANDIDATE, Evaluation
from freshrank.settings import Settings
from freshrank.state.runs import Training
from freshrank_jobs.simulate.reference import NUMERIC, VALUES, Reference
from freshrank_jobs.stages.runner import run_stage
from freshrank_jobs.training.served_model import as_served
from freshrank_models.scorer import score
from tests.builders import DAY, make_spec
from tests.cluster.runs import planned, weights
from tests.waiting import command_of, until

pytestmark = pytest.mark.cluster
SPEC = make_spec(
    features={"categorical": list(VALUES)[:12], "numeric": NUMERIC[:3]},
    model={"embedding_dim": 8, "hidden": [32, 16]},
    train={"batch_size": 512},
    holdout={"fraction": 0.2},
)


@pytest.fixture(scope="module")
def plan(hdfs, tmp_path_factory):
    """Gives the same run again and again, each time in a home of its own. A small cache makes four passes of it."""
    # With fewer rows, their order alone would move the AUC by more than the tests allow.
    rows = pa.concat_tables(Reference(0, 400_000).day(0, DAY))
    rows = rows.append_column("_label_click", rows["clicked"].cast("int8"))

    def again(spec=SPEC, **settings):
        home = tmp_path_factory.mktemp("home")
        settings = {"train_workers": 2, "cache_size": 5_600_000, "checkpoint_seconds": 0} | settings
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


def test_two_workers_learn_as_well_as_one(plan, undisturbed):
    run_stage("train", alone := plan(train_workers=1))
    aucs, trainings = [], [run.require(Training) for run in (alone.run(), undisturbed)]
    for run in (alone.run(), undisturbed):
        labels, scores, *_ = score(as_served(run), run.workspace.records, run.plan.holdout)
        aucs.append(roc_auc_score(labels, scores))
    print(f"AUC of one worker {aucs[0]:.4f}, of two {aucs[1]:.4f}", *trainings, sep="\n")
    assert [(each.workers, each.rows) for each in trainings] == [(1, 320_000), (2, 320_000)]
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
    assert found[0]["rows"] == 80_000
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
    assert (ours.rows, ours.steps, ours.passes, run.partial_checkpoints()) == (320_000, theirs.steps, theirs.passes, [])
    np.testing.assert_array_equal(weights(run.checkpoint), weights(undisturbed.checkpoint))


@pytest.mark.faults
def test_a_workers_own_error_is_the_stages(plan):
    with pytest.raises(PermanentError, match="finds no GPU"):
        run_stage("train", plan(make_spec(features=SPEC.features, train={"require_gpu": True})))
