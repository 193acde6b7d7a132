from datetime import datetime

import pytest
from croniter import croniter
from pydantic import ValidationError

from freshrank.operations.schedule import refresh_crons
from tests.builders import make_spec

LOGS = {"path": "/logs/{day}", "time": "at"}
BASE = {"categorical": ["item", "slot"], "numeric": ["price"], "training_only": {"slot": 1}}
COUNTED = {"counters": {"stats": {"by": "item"}}}


@pytest.mark.parametrize(
    ("features", "others", "message"),
    [
        (COUNTED, {"logs": {"path": "/logs"}}, "set logs.time"),
        ({"time": ["hour"]}, {"logs": {"path": "/logs"}}, "set logs.time"),
        ({"counters": {"stats": {"by": "price"}}}, {}, "'price' is not a column of single ids"),
        ({"counters": {"stats": {"by": "slot"}}}, {}, "stats uses the training-only 'slot'"),
        ({"counters": {"stats": {"by": ["item", "item"]}}}, {}, "same column twice"),
        ({"counters": {"item": {"by": "user"}}}, {}, "'item' is listed 2 times"),
        ({"counters": {"stats": {"by": "item", "windows": ["24h", "1d"]}}}, {}, "equally long"),
        ({"sequences": {"read": {"by": "user", "of": "price"}}}, {}, "add it to `categorical`"),
        ({"sequences": {"read": {"by": "user", "of": "item", "when": "like"}}}, {}, "give one of click"),
        ({"sequences": {"read": {"of": "item", "when": "click"}}}, {}, "need `by`"),
        ({"refresh": "1h"}, {}, "nothing to refresh"),
        (COUNTED | {"refresh": "7h"}, {}, "must divide a day"),
        (COUNTED | {"refresh": "2h"}, {"logs": LOGS | {"path": "/{day}/{hour}"}}, "must divide an hour"),
        (COUNTED, {"serving": {"sent": ["stat"]}}, "serving.sent has 'stat'"),
    ],
)
def test_history_that_cannot_be_computed_or_served_is_refused(features, others, message):
    with pytest.raises(ValidationError, match=message):
        make_spec(**{"logs": LOGS, "features": BASE | features} | others)


@pytest.mark.parametrize(
    ("refresh", "delay", "first", "count"),
    [("1h", None, ["00:05", "01:05"], 24), ("90m", "2h", ["00:35", "02:05"], 16), ("1d", "30m", ["00:35"], 1)],
)
def test_a_refresh_is_scheduled_five_minutes_after_each_cutoffs_labels_are_complete(refresh, delay, first, count):
    spec = make_spec(logs=LOGS | {"label_delay": delay}, features=BASE | COUNTED | {"refresh": refresh})
    minutes = [datetime(2026, 1, 1, hour, minute) for hour in range(24) for minute in range(0, 60, 5)]
    times = [f"{at:%H:%M}" for at in minutes if any(croniter.match(cron, at) for cron in refresh_crons(spec))]
    assert times[:2] == first
    assert len(times) == count
