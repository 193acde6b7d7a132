"""A pipeline's documents in the database, each under its kind and a name. A new kind needs no migration.

A field with an entry for each period, such as a model's coverage, is nearly the same from one run to the next. It is
split by year, month and day into a tree whose nodes are named by their content. A run then adds only the few nodes that
it changed, and storage grows linearly with the runs.
"""

import hashlib
import json
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import groupby
from typing import Any, TypeVar

from freshrank.errors import DamagedError
from freshrank.periods import Period
from freshrank.state.database import Database, Query, starts_with
from freshrank.state.tables import documents, period_nodes
from freshrank.storage.documents import Document, Json

D = TypeVar("D", bound=Document)
_PAGE_ROWS = 100
LEAF_ENTRIES = 32
_PREFIX_LENGTHS = (4, 7, 10)
_NODES_A_QUERY = 500


@dataclass(frozen=True)
class Documents:
    database: Database

    def put(self, name: str, document: Document, written: float | None = None) -> None:
        """Store the document, in place of any other of its kind and name."""
        content = document.model_dump(mode="json") if document.BY_PERIOD else None
        with self.database.transaction():
            if content:
                body = json.dumps(_map_fields(document.BY_PERIOD, partial(store_tree, self.database), content))
            else:
                body = document.model_dump_json()
            self.put_json(document.KIND, name, body, written)

    def put_json(self, kind: str, name: str, body: str, written: float | None = None) -> None:
        values = {"body": body, "written": written or time.time()}
        with self.database.transaction():
            if not self.database.update(documents, documents.c.kind == kind, documents.c.name == name, **values):
                self.database.insert(documents, {"kind": kind, "name": name, **values})

    def get(self, kind: type[D], name: str, only: Period | None = None) -> D | None:
        """Read a document. With `only`, its fields that go by period are complete for that period alone."""
        rows = self.database.rows(self._select(kind, "body").where(documents.c.name == name))
        return self._parse(kind, name, rows[0].body, only) if rows else None

    def require(self, kind: type[D], name: str, only: Period | None = None) -> D:
        if (document := self.get(kind, name, only)) is None:
            raise DamagedError(f"{self._describe(kind, name)} is missing. Run the day again from its start.")
        return document

    def has(self, kind: type[Document], name: str) -> bool:
        return bool(self.database.rows(self._select(kind, "name").where(documents.c.name == name)))

    def names(self, kind: type[Document], prefix: str = "", since: float | None = None) -> list[str]:
        """List in order the names that start with `prefix`, or only those written or touched since a time."""
        wanted = starts_with(documents.c.name, prefix) if since is None else documents.c.written >= since
        return sorted(name for (name,) in self.database.rows(self._select(kind, "name").where(wanted)))

    def all(self, kind: type[D], prefix: str = "") -> dict[str, D]:
        """Read the documents whose names start with `prefix`, in the order of their names."""
        query = self._select(kind, "name", "body").where(starts_with(documents.c.name, prefix))
        return {name: self._parse(kind, name, body) for name, body in self.database.rows(query.order_by("name"))}

    def descending(self, kind: type[D], prefix: str = "", before: str | None = None) -> Iterator[tuple[str, D]]:
        """Yield documents from the last name backwards, reading only as many as the caller takes."""
        query = self._select(kind, "name", "body").where(documents.c.name >= prefix).order_by(documents.c.name.desc())
        last = prefix + "\x7f" if before is None else before
        while page := self.database.rows(query.where(documents.c.name < last).limit(_PAGE_ROWS)):
            for last, body in page:
                yield last, self._parse(kind, last, body)

    def touch(self, kind: type[Document], name: str) -> bool:
        """Mark a document as just written, which retention counts from. Return whether it exists."""
        wanted = documents.c.kind == kind.KIND, documents.c.name == name
        return self.database.update(documents, *wanted, written=time.time()) > 0

    def delete(self, kind: type[Document], name: str) -> None:
        self.database.delete(documents, documents.c.kind == kind.KIND, documents.c.name == name)

    def delete_all(self, kind: type[Document], prefix: str) -> None:
        self.database.delete(documents, documents.c.kind == kind.KIND, starts_with(documents.c.name, prefix))

    def _select(self, kind: type[Document], *columns: str) -> Query:
        return self.database.select(documents, *columns).where(documents.c.kind == kind.KIND)

    def _parse(self, kind: type[D], name: str, body: str, only: Period | None = None) -> D:
        expand = partial(_map_fields, kind.BY_PERIOD, partial(load_tree, self.database, only=only))
        return kind.parse(body, self._describe(kind, name), expand)

    def _describe(self, kind: type[Document], name: str) -> str:
        return f"The {kind.KIND.replace('_', ' ')} {name} of {self.database.pipeline} in the state database"


def _map_fields(paths: Sequence[str], change: Callable[[Any], Any], content: Json) -> Json:
    for path in paths:
        *parents, field = path.split(".")
        owner = reduce(dict.__getitem__, parents, content)
        if field in owner:
            owner[field] = change(owner[field])
    return content


def store_tree(database: Database, value: Json | list[str]) -> Json | list[str]:
    """Store a mapping from periods, or a sorted list of them, and return its reference. A small one stays inline."""
    if len(value) <= LEAF_ENTRIES:
        return value
    entries: Json = value if isinstance(value, dict) else dict.fromkeys(value)
    nodes: dict[str, tuple[str, list[str]]] = {}
    root = _build(sorted(entries.items()), 0, nodes)
    with database.transaction():
        level = {root}
        while level := level - _read(database, level, "digest").keys():
            database.insert(period_nodes, *({"digest": name, "body": nodes[name][0]} for name in level))
            level = {child for name in level for child in nodes[name][1]}
    return {"$tree": root, "is_list": isinstance(value, list)}


def load_tree(database: Database, stored: Any, only: Period | None = None) -> Any:
    """Return the value that `stored` stands for. With `only`, entries far from that period may be left out."""
    if "$tree" not in stored:
        return stored
    entries, level = Json(), [stored["$tree"]]
    while level:
        bodies = _read(database, level, "body")
        nodes = [json.loads(bodies[name]) for name in level]
        for node in nodes:
            entries |= node.get("entries", {})
        children = (child for node in nodes for child in node.get("children", {}).items())
        level = [name for prefix, name in children if only is None or only.startswith(prefix)]
    return sorted(entries) if stored["is_list"] else dict(sorted(entries.items()))


def _build(entries: list[tuple[str, Any]], depth: int, nodes: dict[str, tuple[str, list[str]]]) -> str:
    """Add the subtree's nodes to `nodes`, each as its body and its children's digests, and return its own digest."""
    children = {}
    if len(entries) > LEAF_ENTRIES and depth < len(_PREFIX_LENGTHS):
        groups = groupby(entries, lambda entry: entry[0][: _PREFIX_LENGTHS[depth]])
        children = {prefix: _build(list(group), depth + 1, nodes) for prefix, group in groups}
    body = json.dumps({"children": children} if children else {"entries": dict(entries)}, separators=(",", ":"))
    name = hashlib.sha256(body.encode()).hexdigest()[:20]
    nodes[name] = body, list(children.values())
    return name


def _read(database: Database, digests: Collection[str], column: str) -> dict[str, str]:
    names, values = list(digests), dict[str, str]()
    for start in range(0, len(names), _NODES_A_QUERY):
        wanted = period_nodes.c.digest.in_(names[start : start + _NODES_A_QUERY])
        values |= {
            row[0]: row[-1] for row in database.rows(database.select(period_nodes, "digest", column).where(wanted))
        }
    return values
