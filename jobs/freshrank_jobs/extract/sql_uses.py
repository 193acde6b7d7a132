"""Tells, from the words around it, whether an expression uses a column as text, as an id, as a number or as a time."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

# With "unclear", what the column holds decides. With "any", it matters only for the time column.
Kind = Literal["text", "id", "number", "cast", "time", "unclear", "any"]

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
_COMPARES = {"greatest", "least", "min", "max", "array_min", "array_max", "array_sort", "sort_array"}
# These give one of their arguments, so it is used as their result is.
_PASSES_ON = {*_COMPARES, "coalesce", "nvl", "ifnull", "nullif", "if", "first", "last", "lag", "lead", "element_at"}
_NO_FUNCTION = {*_COMPUTES - _PASSES_ON, "", "(", ",", "||", "then", "else", "select", "where", "on"}
_OPENS, _CLOSES, _MARGIN = ("(", "case"), (")", "end"), [""] * 4


@dataclass(frozen=True)
class Use:
    path: tuple[str, ...]  # a column, or a table or a structure and the names below it
    start: int
    stop: int
    kind: Kind

    @property
    def name(self) -> str:
        return ".".join(self.path)


def uses(expression: str) -> Iterator[Use]:
    """Yield each word, or words joined by dots, that may be a column."""
    found = [match for match in _TOKEN.finditer(expression) if not match[0].startswith("--")]
    words = [*_MARGIN, *(match[0].lower() for match in found), *_MARGIN]
    for at, match in enumerate(found):
        first = last = at + len(_MARGIN)
        while words[last + 1] == "." and _is_name(words[last + 2]):
            last += 2
        if _is_name(words[first]) and words[first - 1] not in (".", "as") and words[last + 1] != "(":
            names = found[at : at + last - first + 1 : 2]
            yield Use(tuple(_unquoted(n[0]) for n in names), match.start(), names[-1].end(), _kind(words, first, last))


def plain_columns(expression: str) -> list[str] | None:
    """Return the columns of an expression that has only operators and constants besides, and otherwise None."""
    words = _TOKEN.findall(expression)
    shape = "".join(map(_shape_of, words))
    if "c(" in shape or not re.fullmatch(r"o*[cv](o+[cv])*", re.sub(r"[()]|(?<=c)(\.c)+", "", shape)):
        return None
    names = (word for at, word in enumerate(words) if shape[at] == "c" and shape[at - 1 : at] != ".")
    return list(map(_unquoted, names))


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


def _kind(words: list[str], first: int, last: int) -> Kind:
    """Tell how the value of the words from `first` to `last` is used."""
    if words[last + 1] == "[" and "]" in words[last:]:
        last = words.index("]", last)
    before, after = words[first - 1], words[last + 1 + (words[last + 1] == "not") :][:4]
    others = {after[0]: next((word for word in after[1:] if word not in ("(", "-")), ""), before: words[first - 2]}
    if "||" in others or after[0] in ("like", "ilike", "rlike", "regexp", "is"):
        return "text"
    if others.keys() & _ARITHMETIC:
        return "time" if "interval" in after else "number"
    compared = [
        _compared(other, operator in _EQUALITY) for operator, other in others.items() if operator in _EQUALITY | _ORDER
    ]
    if compared or before == "case":
        return next(filter(None, compared or [_compared(after[1], True)]), "unclear")
    if before in ("not", "and", "or", "when") or after[0] in ("and", "or", "then") or words[first - 2] == "order":
        return "unclear"
    start, stop = _enclosing(words, first, -1), _enclosing(words, last, 1)
    if not words[start] or not words[stop]:
        return "any"
    function = words[start - 1]
    if function == "in":
        return "id"
    if words[start] == "case" or function in _NO_FUNCTION:
        return _kind(words, start, stop)
    if function not in _PASSES_ON:
        return _as_argument(function, after) or ("unclear" if _COMPUTES.intersection(words) else "any")
    outer = _kind(
        words, start - 1, _enclosing(words, stop + 2, 1) if words[stop + 1 : stop + 3] == ["over", "("] else stop
    )
    is_truth = (function, before) == ("if", "(") or (function != "if" and {"true", "false"} & {*words[start:stop]})
    return "unclear" if is_truth or (function in _COMPARES and outer not in ("number", "time")) else outer


def _enclosing(words: list[str], at: int, step: int) -> int:
    """Find the start or the end of the brackets or the CASE that a word is in. Without one, this is in the margin."""
    depth = 0
    while depth >= 0 and words[at := at + step]:
        depth += step * ((words[at] in _OPENS) - (words[at] in _CLOSES))
    return at


def _as_argument(function: str, after: list[str]) -> Kind | None:
    if function == "cast":
        return "cast" if _NUMBER_TYPE.fullmatch(after[1]) else "time" if re.match("date|time", after[1]) else "text"
    if _NUMBER_FUNCTION.fullmatch(function):
        return "number"
    if _TIME_FUNCTION.fullmatch(function):  # With a pattern after it, the value is text to be parsed.
        parses = re.match("to_|unix_timestamp", function) and "utc" not in function and after[0] == ","
        return "text" if parses else "time"
    return "text" if _TEXT_FUNCTION.fullmatch(function) else None


def _is_name(word: str) -> bool:
    return bool(re.match(r"[^\W\d]|`.", word))


def _unquoted(name: str) -> str:
    return name[1:-1].replace("``", "`") if name[0] == "`" else name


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
