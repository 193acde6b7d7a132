import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import roc_auc_score

from freshrank.errors import InputError
from freshrank.periods import shifted
from freshrank.spec.loading import load_spec
from freshrank_jobs.simulate import Workload
from freshrank_jobs.simulate.feed import Feed
from freshrank_jobs.simulate.write import simulate
from tests.builders import DAY


def feed_day(number, seed=0, days=31):
    return pa.concat_tables(Feed(seed, 40_000, days).day(number, DAY)).to_pandas()


def test_a_day_depends_on_the_seed_and_not_on_how_many_days_follow():
    assert feed_day(1).equals(feed_day(1, days=2))
    assert not feed_day(1).equals(feed_day(1, seed=1))


def test_labels_follow_the_stated_probabilities_and_likes_are_rarer():
    rows = feed_day(0)
    for label, chance in ((rows.clicked, rows.p_click), (rows.likes, rows.p_like)):
        assert label.mean() == pytest.approx(chance.mean(), rel=0.07)
        assert 0.75 < roc_auc_score(label, chance) < 0.95
    assert rows.likes.sum() < rows.clicked.sum() / 3


def test_users_are_heavy_tailed_posts_are_new_and_tastes_drift():
    first, second, later = feed_day(0), feed_day(1), feed_day(30)
    counts = first.user_id.value_counts()
    assert counts.iloc[: len(counts) // 100].sum() > 0.15 * len(first)
    assert 0.4 < (~second.post_id.isin(first.post_id)).mean() < 0.6

    def likeness(other):
        means = [rows[rows.user_id < 100].groupby("user_id").p_click.mean() for rows in (first, other)]
        return np.corrcoef(*means)[0, 1]

    assert likeness(second) > likeness(later) + 0.2


@pytest.mark.parametrize("workload", list(Workload))
def test_the_spec_names_columns_that_were_written(tmp_path, workload):
    spec = load_spec(simulate(tmp_path / "out", workload, "sim", [DAY, shifted(DAY, 1)], 500, 0))
    logs = pq.read_table(spec.logs.path.replace("{day}", str(shifted(DAY, 1))))
    joined = [name for join in spec.logs.joins for name in pq.read_schema(join.path).names]
    assert logs.num_rows == 500
    assert set(spec.features.columns) <= {*logs.column_names, *joined} - {"p_click", "p_like"}
    with pytest.raises(InputError, match="already holds something"):
        simulate(tmp_path / "out", workload, "sim", [DAY], 500, 0)
