"""Works out which features an export can look up in the joined tables, so that callers need send only the keys."""

import re
from collections.abc import Collection, Sequence

from freshrank.records.signatures import JoinedTable
from freshrank.spec import Spec
from freshrank.spec.names import mentioned

# An expression with one of these gives other values at another time, or among other rows.
_UNSTEADY = re.compile(
    r"\b(over|now|rand|randn|random|uniform|uuid|shuffle|curdate|localtimestamp)\s*\(|\bcurrent_|\bunix_timestamp\s*\(\s*\)",
    re.IGNORECASE,
)


class Origins:
    """Knows which table each column comes from. `joined` has the columns of each of the spec's joins."""

    def __init__(self, spec: Spec, logged: Collection[str], joined: Sequence[Collection[str]]) -> None:
        self._spec = spec
        self._origins: dict[str, int | None] = dict.fromkeys(logged)
        for join, columns in enumerate(joined):
            self._origins = dict.fromkeys(columns, join) | self._origins
        self.derived: list[dict[str, str]] = [{} for _ in joined]  # from one table alone
        for name, expression in spec.logs.derive.items():
            used = {self._origins[word] for word in (expression, *mentioned([expression])) if word in self._origins}
            self._origins[name] = origin = used.pop() if len(used) == 1 and not _UNSTEADY.search(expression) else None
            if origin is not None:
                self.derived[origin][name] = expression

    def tables(self) -> list[JoinedTable]:
        spec, features = self._spec, self._spec.features
        # A key must mean the same as the input of its name, if there is one.
        not_ids = set(features.columns) - {*features.categorical, *features.keys_only}
        unfit = {*spec.logs.derive, *not_ids, *features.training_only}
        wanted, tables = [name for name in features.columns if name not in features.training_only], list[JoinedTable]()
        for number, join in reversed(list(enumerate(spec.logs.joins))):
            own = (name for name in dict.fromkeys(wanted) if self._origins.get(name) == number)
            if (columns := [name for name in own if name not in spec.serving.sent]) and unfit.isdisjoint(join.keys):
                tables.insert(0, JoinedTable(join=number, keys=list(join.keys), columns=columns))
                wanted += join.keys
        return tables
