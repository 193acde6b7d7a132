import pytest

from freshrank.errors import InputError
from freshrank.periods import periods_between


def test_days_and_hours_between():
    assert periods_between("2024-02-28", "2024-03-01", False) == ["2024-02-28", "2024-02-29", "2024-03-01"]
    assert periods_between("2025-12-31T23", "2026-01-01T00", True) == ["2025-12-31T23", "2026-01-01T00"]
    assert periods_between("2026-01-01", "2026-01-01", True) == [f"2026-01-01T{hour:02}" for hour in range(24)]


@pytest.mark.parametrize(
    ("first", "message"), [("2026-01-01T05", "come by the day"), ("2026-02-30", "not a day"), ("2027-01-01", "Swap")]
)
def test_a_period_that_does_not_fit_is_explained(first, message):
    with pytest.raises(InputError, match=message):
        periods_between(first, "2026-06-01", False)
