"""What the sections of a spec share: their base class, the limits on input, and the rules for columns' names."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from datetime import timedelta
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

Text = Annotated[str, Field(min_length=1)]
Count = Annotated[int, Field(gt=0)]
NAME = r"^[A-Za-z][A-Za-z0-9_]{0,63}$"
SPAN = r"^[1-9]\d{0,5}[smhd]$"
# These limits are far above real use, and low enough that a wrong file is refused before it fills the memory.
LINE_BYTES = 4 << 20
# Of a quoted CSV field that has line breaks.
QUOTED_BYTES = 256 << 10
LIST_ITEMS = 10_000
# In one input of one request, over all of its rows.
REQUEST_ITEMS, REQUEST_TEXT_BYTES = 1_000_000, 8 << 20
SEQUENCE_ITEMS = 1000
SEGMENT_CHARACTERS = 1000
COLUMNS = 10_000
NESTING = 32
SPEC_BYTES = 256 << 10
SPEC_VALUES = 100_000
# What the columns of a user's id and of an item's id are called, once they are folded. The surest names come first.
ID_WORD = "(id|key|hash|uuid|guid|token)"
_PEOPLE = "user|usr|member|customer|visitor|viewer|reader|listener|player|shopper|buyer|subscriber|account"
_THINGS = "item|article|news|story|post|product|movie|video|song|track|ad|content|doc|document|listing|sku|offer"
USER_NAMES = [
    f"({_PEOPLE}|u){ID_WORD}?",
    f"(hashed|anon|anonymous)?({_PEOPLE})(pseudo|anon|hashed)?{ID_WORD}",
    f"(device|client|cookie|browser|anonymous|anon|distinct|person|profile){ID_WORD}",
]
ITEM_NAMES = [f"(candidate|cand)({_THINGS})?{ID_WORD}?", f"({_THINGS}){ID_WORD}?"]


def length_of(span: str) -> timedelta:
    return timedelta(seconds=int(span[:-1]) * {"s": 1, "m": 60, "h": 3600, "d": 86_400}[span[-1]])


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def folded(name: str) -> str:
    """Reduce a name to lower case, without spaces, dots, hyphens and underscores."""
    return re.sub(r"[\s._-]", "", name).casefold()


def is_named(patterns: Iterable[str], name: str) -> bool:
    return bool(re.fullmatch("|".join(patterns), folded(name)))


def respelt(names: Sequence[str], wanted: Collection[str]) -> list[str]:
    """Spell each name as `wanted` does. If two names could be meant, both are left as they are."""
    present, counts = set(names), Counter(map(folded, names))
    lacking = {folded(name): name for name in wanted if name not in present}
    taken = set(wanted)
    return [name if name in taken or counts[folded(name)] > 1 else lacking.get(folded(name), name) for name in names]


def mentioned(expressions: Iterable[str]) -> list[str]:
    """List every word of these SQL expressions that could be a column. Many will not be."""
    words = list[str]()
    for expression in expressions:
        words.append(expression)
        if expression and not expression.isidentifier():
            from freshrank.spec import sql  # Airflow's DAG parser loads specs, and should not wait for sqlglot.

            words += sql.words(expression).values()
    return words
