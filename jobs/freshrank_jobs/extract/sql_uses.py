"""Tells, from the words around it, whether an expression uses a column as text, as an id, as a number or as a time."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

Kind = Literal["text", "id", "number", "time", "unclear"]

_TOKEN = re.compile(
    r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|`(?:[^`]|``)+`|--[^\n]*|\d[\w.]*|:?\w+|<=>|[<>!=]=|<>|\|\||->|\S"""
)
_TEXT_FUNCTION = re.compile(
    r"substr.*|left|right|.*length|len|split.*|regexp.*|concat.*|replace|translate|[lrb]?trim|[lr]pad|lower|upper|instr"
    r"|locate|contains|startswith|endswith|reverse|string|try_.*|from_json|get_json_object|.*hash.*|md5|sha.*|crc32"
    r"|isnull|isnotnull|count"
)
_NUMBER_FUNCTION = re.compile(
    r"abs|ceil|ceiling|exp|floor|ln|log\w*|pow|power|b?round|sqrt|p?mod|sign|avg|sum|int|bigint|float|double"
    r"|from_unixtime|timestamp_(seconds|millis|micros)"
)
_TIME_FUNCTION = re.compile(
    r"day.*|weekday|weekofyear|hour|minute|second|month.*|quarter|year|date.*|timestamp(diff|add)?|unix_.*|to_.*"
    r"|from_utc_timestamp|extract|trunc"
)
_NUMBER_TYPE = re.compile(r"(tiny|small|big)?int|integer|long|float|double|real|decimal|numeric")
_EQUALITY, _ORDER = {"=", "==", "!=", "<>", "<=>", "in"}, {"<", ">", "<=", ">=", "between"}
_ARITHMETIC = {"+", "-", "*", "/", "%", "div"}
_COMPUTES = {*_EQUALITY, *_ORDER, *_ARITHMETIC, "not", "and", "or", "when", "if", "greatest", "least"}


@dataclass(frozen=True)
class Use:
    name: str
    start: int
    stop: int
    kind: Kind
    is_qualified: bool  # as in logs.shown_at or user.id


def uses(expression: str) -> Iterator[Use]:
    """Yield each word that may be a column."""
    found = [match for match in _TOKEN.finditer(expression) if not match[0].startswith("--")]
    words = ["", "", *(match[0].lower() for match in found), "", "", "", ""]
    computes, functions = any(word in _COMPUTES or _NUMBER_FUNCTION.fullmatch(word) for word in words), [""]
    for at, match in enumerate(found, 2):
        if words[at] in ("(", ")"):
            functions = [*functions, words[at - 1]] if words[at] == "(" else functions[:-1] or [""]
        elif re.match(r"[^\W\d]|`", words[at]) and words[at + 1] not in ("(", ".") and words[at - 1] != "as":
            name = match[0][1:-1].replace("``", "`") if words[at][0] == "`" else match[0]
            first = at - 2 if (is_qualified := words[at - 1] == ".") else at
            kind = _kind(words[max(first - 2, 0) : first][::-1], words[at + 1 : at + 5], functions[-1])
            yield Use(name, *match.span(), kind or ("unclear" if computes else "text"), is_qualified)


def plain_columns(expression: str) -> list[str] | None:
    """Return the columns of an expression that has only operators and constants besides, and otherwise None."""
    words = _TOKEN.findall(expression)
    shape = "".join(map(_shape_of, words))
    if "c(" in shape or not re.fullmatch(r"o*[cv](o+[cv])*", re.sub(r"[()]|(?<=c)(\.c)+", "", shape)):
        return None
    names = (word for at, word in enumerate(words) if shape[at] == "c" and shape[at - 1 : at] != ".")
    return [name[1:-1].replace("``", "`") if name[0] == "`" else name for name in names]


def _shape_of(word: str) -> str:
    """Return c for a column, v for a value, o for an operator, and otherwise the word's first character."""
    if word.lower() in {*_EQUALITY, *_ORDER, *"+-*/%,", "and", "or", "not", "is", "like"} - {"<=>"}:
        return "o"
    if re.fullmatch(r"true|false|null|[\d.]*\d|'[^'\\]*'", word, re.IGNORECASE):
        return "v"
    is_name = re.match(r"[^\W\d]|`.", word) and not re.match(
        r"(current|session)_(date|time|user)|user$", word, re.IGNORECASE
    )
    return "c" if is_name else word if word in "()." else "?"


def casts(expression: str) -> Iterator[tuple[str, str]]:
    """Yield each `cast(... AS type)`, with the expression that it casts."""
    opened: list[tuple[re.Match[str] | None, int, int]] = []
    previous = None
    for match in _TOKEN.finditer(expression):
        if match[0] == "(":
            opened.append((previous, match.end(), 0))
        elif match[0].lower() == "as" and opened:
            opened[-1] = (*opened[-1][:2], match.start())
        elif match[0] == ")" and opened:
            function, start, stop = opened.pop()
            if function and function[0].lower() == "cast" and stop:
                yield expression[function.start() : match.end()], expression[start:stop]
        previous = match


def _kind(before: list[str], after: list[str], function: str) -> Kind | None:
    """`before` holds the nearest word first."""
    after = after[1:] if after[0] == "not" else after
    others = {after[0]: next((word for word in after[1:] if word not in ("(", "-")), ""), before[0]: before[-1]}
    if "||" in others or after[0] in ("like", "ilike", "rlike", "regexp", "is"):
        return "text"
    if others.keys() & _ARITHMETIC:
        return "time" if "interval" in after else "number"
    for operator, other in others.items():
        if operator in _EQUALITY | _ORDER and (kind := _compared(other, operator in _EQUALITY)):
            return kind
    if before[0] not in ("(", ",", "from") or after[0] not in (",", ")", "as"):
        return None
    if function == "cast":
        return "number" if _NUMBER_TYPE.fullmatch(after[1]) else "time" if re.match("date|time", after[1]) else "text"
    if _NUMBER_FUNCTION.fullmatch(function):
        return "number"
    if _TIME_FUNCTION.fullmatch(function):  # With a pattern after it, the value is text to be parsed.
        return (
            "text" if re.match("to_|unix_timestamp", function) and "utc" not in function and after[0] == "," else "time"
        )
    return "text" if _TEXT_FUNCTION.fullmatch(function) else None


def _compared(other: str, for_equality: bool) -> Kind | None:
    if other[:1].isdigit():
        return "number"
    if other in (":start", ":end", ":labels_until", "timestamp", "date") or re.match(r"['\"]\d{4}-\d\d-\d\d", other):
        return "time"
    if other.strip("'\"") in ("true", "false"):
        return None
    if other[:1] in ("'", '"'):
        if for_equality:
            return "id" if re.fullmatch(r"-?\d+", other[1:-1]) else "text"
        return None
    return "id" if for_equality else None
