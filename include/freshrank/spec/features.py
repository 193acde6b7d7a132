"""The `features` section of a spec. Each key but `training_only` has a module of its name in `freshrank.features`."""

from collections import Counter
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from freshrank.spec.common import Count, Section, Text
from freshrank.spec.limits import LIST_ITEMS


def _as_logged(value: object) -> object:
    """Write a boolean as "true" or "false", as its column has it, where pydantic would make 1 and 0."""
    return str(value).lower() if isinstance(value, bool) else value


class Multi(Section):
    separator: Text = Field("|", description="What stands between the items, in text logs and in requests.")
    max_length: Count | None = Field(None, le=LIST_ITEMS, description="Only this many items count: the first.")


class Features(Section):
    categorical: list[Text] = Field([], description="Columns of ids and categories.")
    numeric: list[Text] = Field([], description="Columns of quantities. They need no scaling.")
    multi: dict[Text, Multi] = Field({}, description="Columns that hold a list of ids.")
    crosses: list[Annotated[list[Text], Field(min_length=2)]] = Field(
        [], description="Combinations of categorical features that get weights of their own."
    )
    vectors: dict[Text, Annotated[Count, Field(le=8192)]] = Field(
        {}, description="Columns that hold a list of numbers, each with its fixed length."
    )
    training_only: dict[Text, Annotated[int | float | str, BeforeValidator(_as_logged)]] = Field(
        {}, description="Categorical or numeric features that callers do not send, each with the value to assume."
    )

    @property
    def columns(self) -> list[str]:
        return [*self.categorical, *self.multi, *self.numeric, *self.vectors]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.columns:
            raise ValueError("name at least one categorical, numeric or multi column")
        for name, times in Counter([*self.columns, *map(tuple, self.crosses)]).items():
            if times > 1:
                raise ValueError(f"{name!r} is listed {times} times; keep one")
        for cross in self.crosses:
            for column in cross:
                if column not in self.categorical:
                    raise ValueError(f"the cross {cross} uses {column!r}; add it to `categorical`")
                if column in self.training_only:
                    raise ValueError(f"the cross {cross} uses the training-only {column!r}; take it out of one")
        for column, constant in self.training_only.items():
            if column not in (*self.categorical, *self.numeric):
                raise ValueError(f"add the training-only {column!r} to `categorical` or `numeric` too")
            if isinstance(constant, str if column in self.numeric else float):
                wanted = "a number" if column in self.numeric else "a whole number or text"
                raise ValueError(f"the value to assume for {column!r} must be {wanted}, got {constant!r}")
        if len(self.training_only) == len(self.columns):
            raise ValueError("every feature is training-only, which leaves nothing to score by")
        return self
