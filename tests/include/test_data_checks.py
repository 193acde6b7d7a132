import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from pydantic import ValidationError

from freshrank.data_checks import Profile, findings
from freshrank.lifecycle.quarantine import Decision
from freshrank.logs.input_files import extraction_settings
from freshrank.periods import shifted
from freshrank.state.datasets import DataReports
from freshrank.state.quarantine import Quarantine
from freshrank_jobs.stages.check import check_days
from tests.builders import DAY, dataset_named, make_spec, publish_day, shop_rows, with_column, workspace_in

ROWS = 2000
ORDINARY = shop_rows(ROWS, 99)
TENTH = ORDINARY.slice(0, ROWS // 10)


class Days:
    def __init__(self, folder, first=DAY, **sections):
        self.workspace, self.spec, self.first = workspace_in(folder), make_spec(**sections), first

    def deliver(self, offset, rows=None):
        day = shifted(self.first, offset)
        publish_day(self.workspace, self.spec, day, rows or shop_rows(ROWS, offset), slices=2)
        return dataset_named(self.workspace, day)

    def check(self, offset, rows=None, history=99):
        """The reason that the day is excluded for, if it is."""
        window = self.deliver(offset, rows)
        window = window.model_copy(update={"revisions": dict(sorted(window.revisions.items())[-history:])})
        decision = check_days(self.workspace, self.spec, window).get(window.day)
        return decision and f"{decision.by}: {decision.reason}"

    def warmed(self, count=4):
        assert [self.check(offset) for offset in range(count)] == [None] * count
        return self


def mostly(name, value, rows=ORDINARY):
    return with_column(rows, name, [value if at % 10 else old for at, old in enumerate(rows[name].to_pylist())])


@pytest.mark.parametrize(
    ("rows", "says"),
    [
        (TENTH, "`volume`: the volume is 200 rows, against 2,000 on"),
        (pa.concat_tables([ORDINARY] * 6), "`volume`: the volume is 12,000 rows"),
        (
            with_column(ORDINARY, "_label_click", [0] * ROWS),
            "`label_rate`: the label click is true in 0% of the rows, against 3",
        ),
        (mostly("_label_click", 1), "`label_rate`: the label click is true in 9"),
        (mostly("price", None), "`missing`: price is missing in 90% of the rows, against 0% on 4 recent days"),
        (mostly("item", None), "`missing`: item is missing in 90%"),
        (mostly("tags", ""), "`missing`: tags is missing in 92"),
        (with_column(ORDINARY, "user", [f"u{at % 200}" for at in range(ROWS)]), "`unseen`: 100% of the values of user"),
        (
            with_column(ORDINARY, "price", pc.multiply(ORDINARY["price"], 100).to_pylist()),
            "`drift`: a typical value of price is 7",
        ),
        (with_column(ORDINARY, "price", [7] * ROWS), "`drift`: the spread of price is"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_broken_day_is_named_with_both_figures_and_is_no_baseline_for_the_next(tmp_path, rows, says):
    days = Days(tmp_path).warmed()
    assert says in days.check(4, rows)
    assert "unseen" in says or says in days.check(5, rows)
    assert days.check(6) is None


def test_a_first_weekend_a_calendar_feature_and_tiny_days_raise_nothing(tmp_path):
    days = Days(tmp_path / "large", features={"categorical": ["item", "month"], "numeric": ["weekday"]})
    for offset, count in enumerate([2000] * 5 + [800] * 2 + [2000]):
        rows = shop_rows(count, offset).append_column("month", [[offset // 6] * count])
        assert days.check(offset, rows.append_column("weekday", [[offset % 7] * count])) is None
    days, sizes = Days(tmp_path / "tiny"), np.random.default_rng(0).integers(3, 25, 20)
    assert not any(days.check(offset, shop_rows(count, offset)) for offset, count in enumerate(sizes))


def test_values_from_before_yesterday_are_seen_and_a_few_users_new_ones_raise_nothing(tmp_path):
    days = Days(tmp_path, features={"categorical": ["job"]})

    def check(offset, jobs, count):
        return days.check(offset, shop_rows(count, offset).append_column("job", [np.resize(jobs, count)]))

    assert not any(check(offset, range(20), 600) for offset in range(4))
    assert check(4, range(4), 600) is None
    assert check(5, range(4, 20), 600) is None
    assert "unseen" in check(6, range(20, 40), 600)
    days = Days(tmp_path / "small", features={"categorical": ["job"]})
    assert not any(check(offset, range(4), 60) for offset in range(5))
    assert check(5, range(4, 8), 47) is None


def test_short_lived_ids_a_timestamp_and_a_rare_flag_raise_nothing_even_after_a_refused_day(tmp_path):
    days = Days(tmp_path, features={"categorical": ["post"], "numeric": ["created", "flag"]})
    for offset in range(9):
        at = np.linspace(offset, offset + 1, ROWS)
        columns = {"post": (20 * at).astype(int) + np.arange(ROWS) % 40, "created": 1.77e9 + 86_400 * at}
        rows = pa.table(
            columns | {"flag": 1.0 * (np.arange(ROWS) < 8 - offset), "_label_click": ORDINARY["_label_click"]}
        )
        assert bool(days.check(offset, rows.slice(0, 100) if offset in (5, 6) else rows)) is (offset in (5, 6))


def test_one_day_let_in_on_record_makes_room_for_a_lasting_change(tmp_path):
    days = Days(tmp_path).warmed()
    assert days.check(4, TENTH)
    Quarantine(days.workspace).record(
        Decision(day=shifted(DAY, 4), action="readmit", reason="we left a market", by="a person")
    )
    assert [days.check(offset, TENTH) for offset in (4, 5)] == [None, None]


@pytest.mark.parametrize(("ignore", "stopped"), [(["price"], False), (["missing"], False), (["volume", "user"], True)])
def test_the_spec_may_ignore_a_check_or_a_column(tmp_path, ignore, stopped):
    assert bool(Days(tmp_path, checks={"ignore": ignore}).warmed().check(4, mostly("price", None))) is stopped
    with pytest.raises(ValidationError, match="give a feature, a label or one of rejected, biased, copies, volume"):
        make_spec(checks={"ignore": ["prise"]})


def test_a_day_that_had_no_run_is_checked_by_the_next_but_the_history_before_the_first_run_is_not(tmp_path):
    days = Days(tmp_path)
    for offset in range(5):
        days.deliver(offset, mostly("price", None) if offset == 4 else None)
    assert days.check(5) is None
    days.deliver(6, TENTH)
    assert days.check(7) is None
    assert [decision.day for decision in Quarantine(days.workspace).decisions()] == [shifted(DAY, 6)]


def test_days_that_have_left_the_window_are_still_compared_with(tmp_path):
    days = Days(tmp_path)
    assert [days.check(offset, history=2) for offset in range(4)] == [None] * 4
    assert "on 4 recent days" in days.check(4, TENTH, history=2)


def test_an_edit_to_the_spec_starts_new_baselines_and_lifts_no_exclusion(tmp_path):
    days = Days(tmp_path).warmed()
    assert days.check(4, TENTH)
    days.spec = make_spec(labels={"click": "dwell > 0"})
    for offset in range(5):
        days.deliver(offset, mostly("_label_click", 1, TENTH if offset == 4 else ORDINARY))
    assert list(check_days(days.workspace, days.spec, days.deliver(5, mostly("_label_click", 1)))) == [shifted(DAY, 4)]
    assert DataReports(days.workspace, extraction_settings(days.spec)).of(shifted(DAY, 5)).judged


def test_an_hour_is_compared_with_the_same_hour_of_other_days(tmp_path):
    days = Days(tmp_path, first=f"{DAY}T03")
    for day in range(3):
        assert (days.check(24 * day, TENTH), days.check(24 * day + 9)) == (None, None)
    assert days.check(72, TENTH) is None
    assert "volume" in days.check(81, TENTH)


@pytest.mark.parametrize(
    ("rejected", "recent", "says"),
    [
        (900, 0, None),
        (1200, 0, "10.7% of the rows are unusable (most often, bad time), where the limit is 10%"),
        (500, 3, "4.76% of the rows are unusable (most often, bad time), against 0% on 3 recent days"),
        (100, 3, None),
    ],
)
def test_rejected_rows_have_a_limit_and_may_not_rise_much(rejected, recent, says):
    found = findings(
        Profile(rows=10_000, rejected={"bad time": rejected}), [Profile(rows=10_000, rejected={})] * recent
    )
    assert next((finding.detail for finding in found if not finding.passed), None) == says


def with_clicks_missing(rows, share):
    clicks = rows["_label_click"].to_numpy()
    return with_column(rows, "_label_click", clicks * (np.random.default_rng(0).random(len(clicks)) > share))


@pytest.mark.parametrize("earlier_days", [1, 4])
def test_a_day_that_has_lost_nearly_half_of_its_clicks_is_stopped(tmp_path, earlier_days):
    days = Days(tmp_path)
    for offset in range(earlier_days):
        assert days.check(offset, shop_rows(5000, offset)) is None
    assert "`label_rate`" in days.check(earlier_days, with_clicks_missing(shop_rows(5000, 99), 0.45))


@pytest.mark.parametrize(("rate", "unknown", "passed"), [(0.011, 0, False), (0.016, 0, True), (0.011, 0.99, True)])
def test_a_rare_label_that_has_been_steady_is_judged_by_the_rows_in_which_it_is_known(rate, unknown, passed):
    def day(rate):
        return Profile(rows=100_000, rejected={}, rates={"buy": rate}, unknown={"buy": unknown})

    assert all(each.passed for each in findings(day(rate), [day(0.02), day(0.021), day(0.019)])) is passed


def test_a_label_that_turns_null_is_stopped(tmp_path):
    assert "`missing`: click is missing in 90%" in Days(tmp_path).warmed().check(4, mostly("_label_click", None))
