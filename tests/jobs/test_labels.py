"""A null masks one label of one row, and rejected rows may not bias a label."""

import pandas as pd
import pytest

from freshrank.errors import InputError
from freshrank_jobs.cli.check import check_spec
from tests.builders import DAY
from tests.jobs.extracting import rows_of
from tests.jobs.impressions import deliver, extracted, impressions, preview, refusal, spec_for

PRICE = {"numeric": ["price"]}


@pytest.mark.usefixtures("spark")
@pytest.mark.parametrize(("name", "like"), [("0.parquet", "likes > 0"), ("0.csv", "likes")])
def test_a_null_masks_its_own_label_in_records_and_counters(settings, tmp_path, name, like):
    rows = impressions()
    rows["likes"] = (rows.clicked * (rows.user % 2)).astype("Int64").mask((rows.clicked == 1) & (rows.index % 4 == 0))
    blank = (
        impressions(count=50, seed=1)
        .assign(clicked=pd.NA, likes=pd.NA)
        .astype(dict.fromkeys(["clicked", "likes"], "Int64"))
    )
    deliver(tmp_path, pd.concat([rows, blank]), name=name)
    features = {"counters": {"stats": {"by": "item", "windows": ["7d"]}}}
    spec = spec_for(tmp_path, labels={"click": "clicked", "like": like}, features=features)
    (manifest,) = extracted(settings, spec)
    stored = pd.DataFrame([row["labels"] for row in rows_of(settings, *manifest.slices)])
    assert manifest.rejected == {}
    assert stored[0].value_counts().to_dict() == rows.clicked.value_counts().to_dict() | {2: 50}
    assert stored[1].value_counts().to_dict() == rows.likes.value_counts().to_dict() | {2: rows.likes.isna().sum() + 50}
    (snapshot,) = (settings.storage / "shop/snapshots" / DAY).glob("*/stats")
    counted = pd.read_parquet(snapshot)[["impressions_7d", "click_count_7d", "like_count_7d"]].sum()
    assert counted.tolist() == [2000, rows.clicked.sum(), rows.likes.sum()]
    assert not refusal(settings, spec)


def test_a_label_that_is_true_or_null_is_refused_with_the_way_to_make_null_false(tmp_path, spark):
    deliver(tmp_path, impressions().assign(clicked=lambda rows: rows.clicked.where(rows.clicked == 1)))
    with pytest.raises(InputError, match=r"click is true or null .* `(coalesce.*)`") as refused:
        preview(spec_for(tmp_path))
    mended = preview(spec_for(tmp_path, labels={"click": str(refused.value).split("`")[1]}), spark=spark)
    assert mended.label_rates()["click"] == impressions().clicked.mean()


def spoilt(column, value, which):
    rows = impressions(count=20_000).assign(price="1").astype({column: str})
    rows.loc[which(rows).index, column] = value
    return rows


@pytest.mark.usefixtures("spark")
@pytest.mark.parametrize(
    ("column", "value", "clicked", "count"),
    [("price", "free", 1, 10), ("price", "free", 0, 200), ("clicked", "2", 1, 10)],
)
def test_rejected_rows_whose_labels_differ_stop_the_day_however_few(settings, tmp_path, column, value, clicked, count):
    deliver(tmp_path, spoilt(column, value, lambda rows: rows[rows.clicked.astype(int) == clicked][:count]))
    spec = spec_for(tmp_path, features=PRICE)
    expected = f"the label click is true in {100 * clicked}% of the {count} rows that were rejected because"
    assert f"the data check `biased`: {expected}" in refusal(settings, spec)
    with pytest.raises(InputError, match=expected):
        check_spec(settings, spec, DAY)


@pytest.mark.usefixtures("spark")
def test_rejected_rows_that_are_like_the_others_do_not(settings, tmp_path):
    deliver(tmp_path, spoilt("price", "free", lambda rows: rows.sample(frac=0.08, random_state=0)))
    assert not refusal(settings, spec_for(tmp_path, features=PRICE))


@pytest.mark.usefixtures("spark")
def test_clicks_that_have_no_time_stop_a_log_that_holds_many_days(settings, tmp_path):
    deliver(tmp_path, spoilt("at", "never", lambda rows: rows[rows.clicked == 1][:30]))
    logs = {"path": f"{tmp_path}/logs"}
    with pytest.raises(InputError, match=r"have no time would bias the model: .* 100% of the 30 rows"):
        extracted(settings, spec_for(tmp_path, logs))
    assert extracted(settings, spec_for(tmp_path, logs, checks={"ignore": ["biased"]}))[0].kept == 19_970


@pytest.mark.parametrize("form", ["label first", "label last", "json"])
@pytest.mark.parametrize("is_biased", [True, False])
def test_malformed_lines_are_judged_by_the_labels_that_they_still_show(settings, tmp_path, form, is_biased):
    rows = impressions()
    rows.insert(0 if form == "label last" else 5, "title", "Home")
    rows.loc[rows.item.isin([4, 8] if is_biased else [4, 5, 6, 7]), "title"] = "BROKEN"
    text = rows.to_json(orient="records", lines=True, date_format="iso") if form == "json" else rows.to_csv(index=False)
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs" / DAY).write_text(text.replace("BROKEN", '27", black' if form == "json" else "Home, Shop"))
    spec = spec_for(tmp_path)
    found = preview(spec).tally.rejected_labels(spec)
    broken = rows[rows.title == "BROKEN"]
    assert found == {"the line is malformed": {"click": (broken.clicked.sum(), len(broken))}}
    if is_biased:
        with pytest.raises(InputError, match="rejected because the line is malformed"):
            check_spec(settings, spec, DAY)


def test_unreadable_labels_that_could_be_a_good_part_of_the_clicks_stop_the_day(settings, tmp_path):
    deliver(tmp_path, spoilt("clicked", "click", lambda rows: rows[rows.clicked == "1"][::4]))
    with pytest.raises(InputError, match=r"`biased` .* not true or false in 1,0\d\d rows"):
        check_spec(settings, spec_for(tmp_path), DAY)
