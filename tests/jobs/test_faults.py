"""Each fault is stopped with its own reason while the champion serves, and the next ordinary day goes live unaided."""

from contextlib import ExitStack, suppress

import numpy as np
import pytest
import tensorflow as tf

from freshrank.errors import FreshrankError
from freshrank.state.journal import history
from freshrank.state.runs import Run
from freshrank_jobs.release import fleet as verification
from freshrank_jobs.release.folder import model_server
from freshrank_jobs.stages import register
from freshrank_models.embedding.table import SortedKeys
from freshrank_models.training import checkpoint
from tests.builders import shop_rows, with_column
from tests.jobs.pipeline import Pipeline


class Fleet(Pipeline):
    """On two servers, of which the second can be stopped."""

    def __init__(self, settings, first):
        super().__init__(settings)
        self.alone, self.first, self.second, self.today = settings, first, ExitStack(), -1
        self.restart_second()

    def restart_second(self):
        self.second.close()
        urls = f"{self.first}, {self.second.enter_context(model_server(self.alone))}"
        self.settings = self.alone.model_copy(update={"serving_url": urls})

    @property
    def rows(self):
        """A fifth of the items are new each day. Were a fresh model no better, the gate would refuse one in forty."""
        rows = shop_rows(4000, self.today)
        return with_column(rows, "item", [str(int(item) + 6 * self.today) for item in rows["item"].to_pylist()])

    def next_day(self, fault=lambda *_: None, patch=None):
        self.today += 1
        return self.run(self.today, rows=fault(self, patch) or self.rows)


@pytest.fixture(scope="module")
def fleet(services, tmp_path_factory):
    settings = services.model_copy(update={"serving_url": None, "serving_folder": tmp_path_factory.mktemp("fleet")})
    with model_server(settings) as first:
        fleet = Fleet(settings, first)
        with fleet.second:
            assert [fleet.next_day().outcome for _ in range(3)] == ["promoted"] * 3
            yield fleet


def before(patch, owner, name, mischief):
    real = getattr(owner, name)
    patch.setattr(owner, name, lambda *arguments: (mischief(*arguments), real(*arguments))[1])


def shuffled_labels(fleet, _):
    return with_column(fleet.rows, "_label_click", np.random.default_rng(0).permutation(fleet.rows["_label_click"]))


def all_zero_labels(fleet, _):
    return with_column(fleet.rows, "_label_click", [0] * len(fleet.rows))


def a_feature_gone_null(fleet, _):
    return with_column(fleet.rows, "price", [None] * len(fleet.rows))


def a_tenth_of_the_volume(fleet, _):
    return fleet.rows.slice(0, 400)


def shifted_logits(_, patch):
    before(patch, checkpoint, "save", lambda trainer, _: trainer.ranker.bias.assign_add([1.0]))


def train_serve_skew(_, patch):
    rows = SortedKeys.rows
    patch.setattr(SortedKeys, "rows", lambda *arguments: tf.maximum(rows(*arguments) - 1, 0))


def a_truncated_export(_, patch):
    def truncate(context):
        (weights,) = context.run().export.folder.glob("variables/*.data-*")
        weights.write_bytes(weights.read_bytes()[:100])

    before(patch, register, "register", truncate)


def one_of_two_servers_down(fleet, patch):
    before(patch, verification, "check_latency", lambda *_: fleet.second.close())


@pytest.mark.parametrize(
    ("fault", "outcome", "says"),
    [
        (shuffled_labels, "refused", "The labels do not fit the features"),
        (all_zero_labels, "refused", "the label click is true in 0% of the rows"),
        (a_feature_gone_null, "refused", "price is missing in 100% of the rows"),
        (a_tenth_of_the_volume, "refused", "the volume is 400 rows, against 4,000"),
        (shifted_logits, "refused", "miscalibrated"),
        (train_serve_skew, "refused", "Train/serve skew"),
        (a_truncated_export, "failed", "could not load version"),
        (one_of_two_servers_down, "failed", "does not answer"),
    ],
)
def test_a_fault_is_stopped_and_the_next_day_is_promoted(fleet, monkeypatch, fault, outcome, says):
    champion, on_disk = fleet.live(), fleet.on_disk()
    with fleet.traffic() as reached, monkeypatch.context() as patch, suppress(FreshrankError):
        fleet.next_day(fault, patch)
    if fault is one_of_two_servers_down:
        fleet.restart_second()
    stopped = history(fleet.workspace)[-1]
    assert (stopped.outcome, says in stopped.reason) == (outcome, True), stopped.reason
    assert ("train" in stopped.seconds) == ("data check" not in stopped.reason)
    assert (reached, fleet.live(), fleet.on_disk()) == ({champion}, champion, on_disk)
    following = fleet.next_day()
    learnt = Run(fleet.workspace, following.run).plan.coverage.learnt
    assert (stopped.day in learnt) is (
        fault in (shifted_logits, train_serve_skew, a_truncated_export, one_of_two_servers_down)
    )
    assert (following.outcome, following.version) == ("promoted", fleet.live()), following.reason
