"""The `release` and `monitoring` sections of a spec: how a model goes live, and how it is watched from then on."""

from datetime import timedelta
from typing import Literal, Self

from pydantic import Field, model_validator

from freshrank.spec.common import Section, length_of


class ReleasePolicy(Section):
    mode: Literal["auto", "approve", "canary"] = Field(
        "auto", description="Who puts live a model that has passed the gate: the run, a person, or real clicks."
    )
    share: float = Field(0.1, ge=0.001, le=0.5, description="For canary: the share of users that get the challenger.")
    trial: str = Field(
        "7d",
        pattern=r"^[1-9]\d{0,2}[hd]$",
        description="For canary: after so much traffic, a challenger that is not clearly worse goes live.",
    )

    @property
    def canary_share(self) -> float:
        return self.share if self.mode == "canary" else 0

    @property
    def trial_length(self) -> timedelta:
        return length_of(self.trial)

    @model_validator(mode="after")
    def _options_fit_the_mode(self) -> Self:
        for name in ("share", "trial"):
            if self.mode != "canary" and getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(f"`{name}` has no effect in the mode {self.mode}; remove it, or set `mode: canary`")
        return self


class Monitoring(Section):
    max_auc_drop: float = Field(
        0.02, gt=0, le=1, description="Page if the live model's AUC is clearly this far below that of recent days."
    )
    max_skew: float | None = Field(
        None,
        gt=0,
        le=1,
        description="Page if a larger share of the logged scores differ from the recomputed ones.",
    )
