"""Stores mappings that have an entry for each period, such as a model's coverage, without repeating them.

Each run's mapping is nearly the same as the last run's. It is split by year, month and day into a tree whose nodes
are named by their content, so a run adds only the few nodes that it changed, and storage grows linearly with the runs.
"""

import hashlib
import json
from collections.abc import Collection
from itertools import groupby
from typing import Any

from freshrank.periods import Period
from freshrank.state.database import Database
from freshrank.state.tables import period_nodes
from freshrank.storage.documents import Json

LEAF_ENTRIES = 32
_PREFIX_LENGTHS = (4, 7, 10)
_NODES_A_QUERY = 500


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
    names, found = list(digests), dict[str, str]()
    for start in range(0, len(names), _NODES_A_QUERY):
        wanted = period_nodes.c.digest.in_(names[start : start + _NODES_A_QUERY])
        found |= {
            row[0]: row[-1] for row in database.rows(database.select(period_nodes, "digest", column).where(wanted))
        }
    return found
