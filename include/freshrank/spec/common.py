"""The base class and the types that the sections of a spec share."""

from datetime import timedelta
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

Text = Annotated[str, Field(min_length=1)]
Count = Annotated[int, Field(gt=0)]
NAME = r"^[A-Za-z][A-Za-z0-9_]{0,63}$"
SPAN = r"^[1-9]\d{0,5}[smhd]$"


def length_of(span: str) -> timedelta:
    return timedelta(seconds=int(span[:-1]) * {"s": 1, "m": 60, "h": 3600, "d": 86_400}[span[-1]])


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
