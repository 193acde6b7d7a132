"""The `features` section of a spec. Each kind of feature has a module of its key's name in `freshrank.features`."""

import collections
from datetime import timedelta
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from freshrank.spec.common import LIST_ITEMS, NAME, SEQUENCE_ITEMS, Count, Section, Text, length_of

# The keys of the section that declare no features.
OPTIONS = ("wide_crosses", "training_only", "refresh", "refresh_lag")
# The model's input for `features.time`.
REQUEST_TIME = "request_time"
SHORTEST_REFRESH = timedelta(minutes=5)


def _as_logged(value: object) -> object:
    """Write a boolean as "true" or "false", as its column has it, where pydantic would make 1 and 0."""
    return str(value).lower() if isinstance(value, bool) else value


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


Window = Annotated[str, Field(pattern=r"^([1-9]\d{0,3}[mh]|[1-9]\d{0,2}d)$")]
Columns = Annotated[list[Text], Field(min_length=1), BeforeValidator(_as_list, json_schema_input_type=str | list[str])]
End = Literal["first", "last"]


class Multi(Section):
    separator: Text = Field("|", description="What stands between the items, in text logs and in requests.")
    max_length: Count | None = Field(None, le=LIST_ITEMS, description="Only this many items count.")
    keep: End = Field("first", description="Which items of a longer list count.")


class Counter(Section):
    by: Columns = Field(description="The column to count by, or several.")
    windows: list[Window] = Field(
        ["1d", "7d"], min_length=1, max_length=8, description="How far back each count reaches: 30m, 1h or 7d."
    )


class Sequence(Section):
    of: Text = Field(description="The categorical feature whose values are remembered, and whose embeddings they use.")
    by: Columns | None = Field(None, description="Whose history it is. Left out, the logs have a column of this name.")
    when: Text | None = Field(None, description="The label that puts an item in the history. By default, the main one.")
    window: Window = Field("90d", description="Older items are forgotten.")
    length: Count = Field(50, le=SEQUENCE_ITEMS, description="Only the newest so many items count.")
    separator: Text = Field("|", description="What stands between the items, in text logs and in requests.")
    keep: End = Field("last", description="The end of a logged or sent list at which the newest items are.")

    @model_validator(mode="after")
    def _computed_or_logged(self) -> Self:
        if self.by is None and (self.when or self.window != type(self).model_fields["window"].default):
            raise ValueError("`when` and `window` need `by`, the column that tells whose history it is")
        return self


class Features(Section):
    categorical: list[Text] = Field([], description="Columns of ids and categories.")
    numeric: list[Text] = Field([], description="Columns of quantities. They need no scaling.")
    multi: dict[Text, Multi] = Field({}, description="Columns that hold a list of ids.")
    crosses: list[Annotated[list[Text], Field(min_length=2)]] = Field(
        [], description="Combinations of categorical features that get weights of their own."
    )
    wide_crosses: list[Annotated[list[Text], Field(min_length=2)]] | Literal["auto"] = Field(
        "auto", description="Crosses that the network does not see. With auto, the first extraction finds useful pairs."
    )
    vectors: dict[Text, Annotated[Count, Field(le=8192)]] = Field(
        {}, description="Columns that hold a list of numbers, each with its fixed length."
    )
    text: list[Text] = Field([], description="Columns of free text, such as titles. The model cuts them into words.")
    time: list[Literal["hour", "weekday"]] = Field([], description="Parts of each row's time, in the logs' time zone.")
    counters: dict[Annotated[str, Field(pattern=NAME)], Counter] = Field(
        {}, description="For each key and window: how often it was shown, and each label's count and rate."
    )
    sequences: dict[Text, Sequence] = Field({}, description="Histories of items, to which the candidate attends.")
    training_only: dict[Text, Annotated[int | float | str, BeforeValidator(_as_logged)]] = Field(
        {}, description="Categorical or numeric features that callers do not send, each with the value to assume."
    )
    refresh: Window | None = Field(
        None, description="How often the served counters and sequences are renewed. By default, with each run."
    )
    refresh_lag: Window | None = Field(
        None, description="The time from a snapshot's last label to its going live. Training allows for it."
    )

    @property
    def columns(self) -> list[str]:
        return [*self._declared_columns, *self.keys_only]

    @property
    def all_crosses(self) -> list[list[str]]:
        return [*self.crosses, *([] if self.wide_crosses == "auto" else self.wide_crosses)]

    @property
    def inputs(self) -> list[str]:
        """List what a model is given: the columns, and the time."""
        return [*self.columns, *[REQUEST_TIME] * bool(self.time)]

    @property
    def keys_only(self) -> list[str]:
        """List the columns that counters and sequences go by, and that are not features themselves."""
        by = (column for columns in self.history_keys.values() for column in columns)
        return [column for column in dict.fromkeys(by) if column not in self.categorical]

    @property
    def history_keys(self) -> dict[str, list[str]]:
        """Map each feature that is computed from earlier rows to the columns that it goes by."""
        declared: dict[str, Counter | Sequence] = self.counters | self.sequences
        return {name: options.by for name, options in declared.items() if options.by}

    @property
    def _declared_columns(self) -> list[str]:
        logged = (name for name, options in self.sequences.items() if options.by is None)
        return [*self.categorical, *self.multi, *self.numeric, *self.vectors, *self.text, *logged]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.columns:
            raise ValueError("name at least one categorical, numeric or multi column")
        computed = [*self.counters, *(name for name, options in self.sequences.items() if options.by)]
        for column in set(self.keys_only) & set(self._declared_columns):
            raise ValueError(f"{column!r} is not a column of single ids, so nothing can go by it; derive one that is")
        for name, times in collections.Counter([*self.inputs, *map(tuple, self.all_crosses), *computed]).items():
            if times > 1:
                raise ValueError(f"{name!r} is listed {times} times; keep one")
        if len(set(self.time)) < len(self.time):
            raise ValueError("`time` has the same part twice; keep one")
        for cross in self.all_crosses:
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

    @model_validator(mode="after")
    def _consistent_history(self) -> Self:
        for name, sequence in self.sequences.items():
            if sequence.of not in self.categorical:
                raise ValueError(
                    f"the sequence {name} shares the embeddings of {sequence.of!r}; add it to `categorical`"
                )
        used = [*self.history_keys.items(), *((name, [options.of]) for name, options in self.sequences.items())]
        for name, columns in used:
            if hidden := set(columns) & self.training_only.keys():
                raise ValueError(f"{name} uses the training-only {min(hidden)!r}; take it out of one")
            if len(set(columns)) < len(columns):
                raise ValueError(f"{name} goes by the same column twice; keep one")
        for name, counter in self.counters.items():
            if len(set(map(length_of, counter.windows))) < len(counter.windows):
                raise ValueError(f"two windows of {name} are equally long; keep one")
        if (self.refresh or self.refresh_lag) and not self.history_keys:
            raise ValueError("there is nothing to refresh; add a counter or a sequence with `by`")
        if self.refresh and ((step := length_of(self.refresh)) < SHORTEST_REFRESH or timedelta(days=1) % step):
            raise ValueError("`refresh` must divide a day, and be 5m or more: 15m, 1h or 6h, say")
        return self


def shown_name(feature: str) -> str:
    """Spell a feature's name for people. That of a cross or of a part of the time has a separator in it."""
    return feature.replace(f"{REQUEST_TIME}\x1f", "time.").replace("\x1f", " x ")
