"""Parses the spec's Spark SQL with sqlglot, and tells how it uses its columns. Spark itself runs the user's text."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, cast

from sqlglot import TokenType, exp
from sqlglot.dialects.spark import Spark
from sqlglot.errors import SqlglotError
from sqlglot.parsers.spark import SparkParser

from freshrank.errors import InputError
from freshrank.spec.common import folded

# With "unclear", what the column holds decides. With "any", it matters only for the time column.
Kind = Literal["text", "id", "number", "cast", "time", "unclear", "any"]

_FUNCTIONS: dict[Kind, str] = {
    "number": "abs|ceil|ceiling|exp|floor|ln|log.*|pow|power|b?round|sqrt|p?mod|sign|avg|sum|int|bigint|float|double"
    "|from_unixtime|timestamp_(seconds|millis|micros)",
    "time": "day.*|weekday|weekofyear|hour|minute|second|month.*|quarter|year|date.*|timestamp(diff|add)?|unix_.*|to_.*"
    "|from_utc_timestamp|extract|trunc",
    "text": "substr.*|left|right|.*length|len|split.*|regexp.*|concat.*|replace|translate|[lrb]?trim|[lr]pad|lower"
    "|upper|instr|locate|contains|startswith|endswith|reverse|string|try_.*|from_json|get_json_object|.*hash.*|md5"
    "|sha.*|crc32|isnull|isnotnull|count",
}
FALLBACKS = {"coalesce", "nvl", "ifnull"}
_COMPARING = {"greatest", "least", "min", "max", "array_min", "array_max", "array_sort", "sort_array"}
# These return one of their arguments, which is therefore used as their result is.
_CHOOSING = {*_COMPARING, *FALLBACKS, "nullif", "if", "first", "last", "lag", "lead", "element_at"}
_UNSTEADY = "now|rand|randn|randstr|random|uniform|uuid|shuffle|curdate|localtimestamp|current.*"
_NOT_RESERVED = "LIKE", "RETURNING", "CREATE", "DROP", "GRANT", "ROLLBACK", "GLOB"
_ARITHMETIC = exp.Add, exp.Sub, exp.Mul, exp.Div, exp.Mod, exp.IntDiv, exp.Neg
_EQUALITY, _ORDER = (exp.EQ, exp.NEQ, exp.NullSafeEQ, exp.In), (exp.LT, exp.LTE, exp.GT, exp.GTE, exp.Between)
COMPARISONS = *_EQUALITY, *_ORDER


class _Parser(SparkParser):
    """Leaves each call under the name that it was written with, and accepts more keywords as columns' names."""

    FUNCTIONS = {"ARRAY": SparkParser.FUNCTIONS["ARRAY"]}
    STRICT_CAST = True
    ID_VAR_TOKENS = SparkParser.ID_VAR_TOKENS | {TokenType[word] for word in _NOT_RESERVED}


@dataclass(frozen=True)
class Use:
    """A place where SQL names a column."""

    node: exp.Expr
    path: tuple[str, ...]  # a column, or a table or a structure and the names below it
    start: int
    stop: int
    kind: Kind

    @property
    def name(self) -> str:
        return ".".join(self.path)


@lru_cache(4096)
def parse(text: str) -> exp.Expr | None:
    """Return the tree of an expression or a query, or None if sqlglot cannot parse it."""
    text = enclosed(text)  # Otherwise `comment > 0` would begin a statement.
    try:
        (tree,) = _Parser(dialect=(dialect := Spark())).parse(dialect.tokenize(text), text)
    except (SqlglotError, RecursionError, ValueError):
        return None
    return tree.this if isinstance(tree, exp.Paren | exp.Subquery) else None


def enclosed(text: str) -> str:
    return f"({text.rstrip().rstrip(';')}\n)"


def require_parsed(text: str, role: str) -> exp.Expr:
    if tree := parse(text):
        return tree
    raise InputError(
        f"freshrank cannot tell how {role} uses its columns, because it cannot parse that SQL. Put backticks around "
        "each column that is named like a keyword, or write it in another way."
    )


@lru_cache(4096)
def words(text: str) -> dict[int, str]:
    """Map the start of each word or quoted name to its text. This works on SQL that cannot be parsed, too."""
    try:
        tokens = Spark().tokenize(enclosed(text))
    except SqlglotError:
        return {}
    texts = TokenType.STRING, TokenType.RAW_STRING, TokenType.NUMBER
    names = (token for token in tokens if token.token_type not in texts)
    return {t.start - 1: t.text for t in names if t.token_type == TokenType.IDENTIFIER or re.fullmatch(r"\w+", t.text)}


@lru_cache(4096)
def uses(text: str) -> list[Use]:
    """List the places that name a column, from left to right."""
    tree, places = parse(text), []
    for column in tree.find_all(exp.Column) if tree else ():
        node, parts = cast(exp.Expr, column), list[exp.Expr](column.parts)
        while isinstance(node.parent, exp.Dot):
            parts, node = [*parts, node.parent.expression], node.parent
        if all(isinstance(part, exp.Identifier) and "start" in part.meta for part in parts):
            path = tuple(part.name for part in parts)
            places.append(Use(node, path, start_of(node), parts[-1].meta["end"], _kind(node)))
    return sorted(places, key=lambda use: use.start)


def start_of(node: exp.Expr) -> int:
    """Return where a node's first name starts in the text, which lacks the bracket that `parse` adds."""
    return int(min((name.meta.get("start", 0) for name in node.find_all(exp.Identifier)), default=0)) - 1


def function_name(node: exp.Expr) -> str:
    """Return the name of the function that a node calls, in lower case. It is empty if the node is no call."""
    if isinstance(node, exp.Anonymous):
        return node.name.lower()
    return node.sql_name().lower() if isinstance(node, exp.Func) and not isinstance(node, exp.Binary) else ""


def required_columns(text: str) -> list[str]:
    """List the columns of an expression that has only operators and constants besides."""
    tree = parse(text)
    is_simple = tree and not any(function_name(node) or isinstance(node, exp.Query) for node in tree.walk())
    return [text] if text.isidentifier() else [use.path[0] for use in uses(text) if is_simple]


def sees_other_rows(text: str) -> bool:
    return bool((tree := parse(text)) and tree.find(exp.Window, exp.Select))


def is_steady(text: str) -> bool:
    """Say whether an expression gives a row the same value at any time, and among any other rows."""
    tree = parse(text)
    calls = [(function_name(node), node.expressions) for node in tree.walk()] if tree else []
    moving = (re.fullmatch(_UNSTEADY, name) or (name == "unix_timestamp" and not values) for name, values in calls)
    return bool(tree) and not (sees_other_rows(text) or any(moving))


def join_keys(query: str) -> list[str]:
    """List the columns in the conditions of a query's joins."""
    joins = tree.find_all(exp.Join) if (tree := parse(query)) else ()
    conditions = [part for join in joins for part in (join.args.get("on"), *(join.args.get("using") or ())) if part]
    return [name.name for condition in conditions for name in condition.find_all(exp.Identifier)]


def sees_unnamed_columns(query: str) -> bool:
    """Say whether a column can change which rows come out, or another column's values, without being named."""
    for node in tree.walk() if (tree := parse(query)) else ():
        holder = node.parent if node.is_star and isinstance(node, exp.Column | exp.Star) else None
        if isinstance(holder, exp.Select) and (holder.args.get("distinct") or holder.args.get("group")):
            return True
        if holder and not isinstance(holder, exp.Select | exp.Column) and function_name(holder) != "count":
            return True
        if isinstance(node, exp.Except | exp.Intersect | exp.Pivot) or function_name(node) == "identifier":
            return True
        if node.args.get("method") == "NATURAL" or (isinstance(node, exp.Union) and node.args.get("distinct")):
            return True
    return False


def only_handed_on(query: str, names: Collection[str], needed: Collection[str]) -> list[str]:
    """List the columns whose values the query never looks at, provided that each row has them from one logged row."""
    if not (tree := parse(query)) or sees_unnamed_columns(query) or _counts_columns(tree):
        return []
    selects = list(filter(_hands_on, tree.find_all(exp.Select)))
    sources = Counter(
        table.name for table in tree.find_all(exp.Table) if any(table.parent_select is s for s in selects)
    )
    others = (select for select in tree.find_all(exp.Select) if not _hands_on(select))
    if max(sources.values(), default=0) > 1 or any(s.is_star and not isinstance(s.parent, exp.Exists) for s in others):
        return []
    items = [item for select in selects for item in select.expressions if isinstance(item.unalias(), exp.Column)]
    places = {start_of(name) for item in items for name in (item.unalias().this, item.args.get("alias")) if name}
    seen = set(map(folded, [*needed, *(word for start, word in words(query).items() if start not in places)]))
    while (
        renamed := {folded(item.unalias().name) for item in items if item.alias and folded(item.alias) in seen} - seen
    ):
        seen |= renamed
    return [name for name in names if folded(name) not in seen]


def keeps_order(query: str) -> bool:
    """Say whether a query takes the rows of one table one by one, so that they come out in their order."""
    if not isinstance(tree := parse(query), exp.Select):
        return False
    clauses, nodes = (
        {name for name, clause in tree.args.items() if clause},
        tree.find_all(exp.Select, exp.Window, exp.Table),
    )
    return clauses <= {"expressions", "from_", "where"} and [type(node) for node in nodes] == [exp.Select, exp.Table]


def _counts_columns(tree: exp.Expr) -> bool:
    """Say whether a query refers to any column by its place, as a union does, and `ORDER BY 1`."""
    renames = (alias.columns for alias in tree.find_all(exp.TableAlias) if not isinstance(alias.parent, exp.Lateral))
    return any([tree.find(exp.Union), *renames, *(not key.find(exp.Column) for key in tree.find_all(exp.Ordered))])


def _hands_on(select: exp.Select) -> bool:
    """Say whether a SELECT gives its rows, uncompared, to a FROM or to the result."""
    holder = select.parent
    while isinstance(holder, exp.Subquery | exp.Paren):
        holder = holder.parent
    is_table = holder is None or isinstance(holder, exp.From | exp.Join | exp.CTE)
    return is_table and not (select.args.get("group") or select.args.get("distinct"))


def _kind(node: exp.Expr) -> Kind:
    """Tell what a value is used as, from the node above it."""
    parent = node.parent
    if parent is None:
        return "any"
    is_first, siblings = node is parent.this, [other for other in parent.iter_expressions() if other is not node]
    if isinstance(parent, exp.DPipe | exp.Like | exp.ILike | exp.RegexpLike | exp.Is | exp.NullSafeNEQ):
        return "text"
    if isinstance(parent, _ARITHMETIC):
        return "time" if any(isinstance(other, exp.Interval) for other in siblings) else "number"
    if isinstance(parent, COMPARISONS):
        return _compared_with(siblings[0] if is_first and siblings else parent.this, isinstance(parent, _EQUALITY))
    if isinstance(parent, exp.Case) and is_first:
        return _compared_with(parent.args["ifs"][0].this, True)
    if isinstance(parent, exp.Not | exp.Connector | exp.Ordered) or (isinstance(parent, exp.If) and is_first):
        return "unclear"
    if isinstance(parent, exp.Paren | exp.Case | exp.Distinct) or parent.arg_key == "ifs":
        return _kind(parent)
    if isinstance(parent, exp.Window | exp.IgnoreNulls | exp.Filter | exp.Bracket) and is_first:
        return _kind(parent)
    if type(parent) is exp.Cast:
        is_number, is_time = parent.is_type(*exp.DataType.NUMERIC_TYPES), parent.is_type(*exp.DataType.TEMPORAL_TYPES)
        return "cast" if is_number else "time" if is_time else "text"
    return _as_argument(node, parent, siblings) if function_name(parent) else "any"


def _as_argument(node: exp.Expr, call: exp.Expr, others: list[exp.Expr]) -> Kind:
    name = function_name(call)
    if name in _CHOOSING:
        outer, is_truth = _kind(call), name != "if" and any(isinstance(other, exp.Boolean) for other in others)
        return "unclear" if is_truth or (name in _COMPARING and outer not in ("number", "time")) else outer
    if name.startswith(("to_", "unix_timestamp")) and "utc" not in name and node.index == 0 and others:
        return "text"  # A pattern follows, by which it is parsed.
    named = (kind for kind, names in _FUNCTIONS.items() if re.fullmatch(names, name))
    return next(named, "unclear" if call.root().find(*COMPARISONS, *_ARITHMETIC, exp.Connector) else "any")


def _compared_with(other: exp.Expr, for_equality: bool) -> Kind:
    other = other.unnest()
    if isinstance(other, exp.Add | exp.Sub) and (other.this.is_number or other.find(exp.Interval)):
        return "number" if other.this.is_number else "time"
    text = other.name.lower() if other.is_string else None
    if other.is_number or isinstance(other, exp.Mul | exp.Div | exp.Mod) or other.is_type(*exp.DataType.NUMERIC_TYPES):
        return "number"
    is_bound = isinstance(other, exp.Placeholder) and other.name != "day"
    is_time = other.is_type(*exp.DataType.TEMPORAL_TYPES) or function_name(other) in ("timestamp", "date")
    if is_bound or is_time or re.match(r"\d{4}-\d\d-\d\d", text or ""):
        return "time"
    if isinstance(other, exp.Boolean) or text in ("true", "false") or not for_equality:
        return "unclear"
    return "id" if text is None or re.fullmatch(r"-?\d+", text) else "text"
