"""The hour and the weekday at which a row was shown, in the logs' time zone."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from freshrank.features.base import EncodedKeys, Feature, KeyFeature, RawRows, Setting
from freshrank.features.keys import Keys, value_keys
from freshrank.logs.times import local_times
from freshrank.spec.features import REQUEST_TIME, Features

# For each part: the seconds in one, how many there are, and which one 1970 began with. Monday is 0.
PARTS = {"hour": (3600, 24, 0), "weekday": (86_400, 7, 3)}


@dataclass(frozen=True)
class RequestTime(Feature):
    """The input that the parts are made of: seconds since 1970, as text. Extraction fills it from `logs.time`."""

    TITLE = "time"
    CHECKS = ()

    @classmethod
    def declared_in(cls, section: Features, setting: Setting) -> list[Self]:
        return [cls(REQUEST_TIME)] if section.time else []

    def summarise(self, values: pa.Array) -> tuple[int, str]:
        return len(values), "seconds since 1970"


@dataclass(frozen=True)
class TimePart(KeyFeature):
    TITLE = "time"
    CHECKS = ()

    part: str
    timezone: str

    @classmethod
    def declared_in(cls, section: Features, setting: Setting) -> list[Self]:
        return [cls(f"{REQUEST_TIME}\x1f{part}", part, setting.timezone) for part in section.time]

    @property
    def is_logged(self) -> bool:
        return False

    @property
    def keys(self) -> Keys:
        """Return the key of each hour or weekday."""
        return value_keys(self.name, pa.array(map(str, range(PARTS[self.part][1]))))

    def encode(self, rows: RawRows) -> EncodedKeys:
        (length, count, first), times = PARTS[self.part], rows.values(REQUEST_TIME).cast(pa.int64()).to_numpy()
        seconds = local_times(times * 1_000_000, self.timezone) // 1_000_000
        used, indices = np.unique((seconds // length + first) % count, return_inverse=True)
        return EncodedKeys(self.keys[used], indices, missing=0)


KIND = TimePart
