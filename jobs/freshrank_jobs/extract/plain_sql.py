"""Evaluates plain SQL with Arrow: comparisons, logic, choices and simple arithmetic, with exactly Spark's results.

Whatever Spark might do otherwise, such as comparing text with a number, raises NotPlainError and is left to Spark.
"""

import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from functools import reduce
from typing import TypeAlias

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types
from sqlglot import exp

from freshrank.spec.sql import FALLBACKS, function_name, start_of

Value: TypeAlias = pa.Array | pa.Scalar
_DIGITS = {pa.int8(): 3, pa.int16(): 5, pa.int32(): 10, pa.int64(): 20}
_WIDENING = [*_DIGITS, pa.float32(), pa.float64()]
_TRUTHS = pa.array(["t", "true", "y", "yes", "1", "f", "false", "n", "no", "0"])


class NotPlainError(Exception):
    pass


def evaluate(node: exp.Expr, columns: Mapping[int, pa.Array]) -> Value:
    """`columns` has the values for each place in the text that names a column."""

    def values(*nodes: exp.Expr | None) -> list[Value]:
        return [evaluate(child or exp.Null(), columns) for child in nodes]

    if isinstance(node, exp.Column | exp.Dot) and start_of(node) in columns:
        return columns[start_of(node)]
    if isinstance(node, exp.Literal | exp.Boolean | exp.Null) or node.is_number:
        return _constant(node)
    if type(node) in _OPERATORS:
        operands = node.flatten() if isinstance(node, exp.Connector) else node.iter_expressions()
        result = _OPERATORS[type(node)](*values(*operands))
        return pc.invert(result) if node.args.get("negate") else result
    if isinstance(node, exp.Between) and not node.args.get("symmetric"):
        value, low, high = values(node.this, node.args["low"], node.args["high"])
        return pc.invert(pc.or_kleene(_less(value, low), _less(high, value)))
    if isinstance(node, exp.In) and node.expressions:
        return _is_in(*_alike(*values(node.this, *node.expressions)))
    if function_name(node) in FALLBACKS and len(node.expressions) > 1:
        return pc.coalesce(*_alike(*values(*node.expressions)))
    if isinstance(node, exp.If) or (isinstance(node, exp.Case) and not node.this):
        branches, otherwise = node.args.get("ifs", [node]), node.args.get("default") or node.args.get("false")
        *results, chosen = _alike(*values(*(branch.args["true"] for branch in branches), otherwise))
        for branch, result in reversed(list(zip(branches, results, strict=True))):
            chosen = pc.if_else(pc.fill_null(truth(*values(branch.this)), False), result, chosen)
        return chosen
    raise NotPlainError


def truth(value: Value) -> Value:
    _require(value.type == pa.bool_())
    return value


def as_truths(texts: Value) -> Value:
    """Read text as Spark casts it to a boolean."""
    return pc.less(pc.index_in(pc.utf8_lower(pc.utf8_trim_whitespace(texts)), _TRUTHS), len(_TRUTHS) // 2)


def _require(condition: object) -> None:
    if not condition:
        raise NotPlainError


def _constant(node: exp.Expr) -> pa.Scalar:
    if not node.is_number:
        return pa.scalar(node.to_py())
    text = node.sql()
    _require(re.fullmatch(r"-?[\d.]{1,18}([eE][-+]?\d\d?)?", text))
    if "e" in text.lower():
        return pa.scalar(float(text))
    if "." in text:
        return pa.scalar(Decimal(text))
    return pa.scalar(int(text), pa.int32() if -(2**31) <= int(text) < 2**31 else pa.int64())


def _alike(*values: Value) -> list[Value]:
    """Cast the values to the type that Spark widens them to."""
    kinds = {value.type for value in values} - {pa.null()}
    decimals = [_as_decimal(kind) for kind in kinds if kind in _DIGITS or types.is_decimal(kind)]
    if len(kinds) == 1:
        _require(not types.is_nested(kind := kinds.pop()))
    elif kinds and kinds <= set(_WIDENING):
        kind = max(kinds, key=_WIDENING.index)
    elif kinds and len(decimals) == len(kinds):
        scale = max(decimal.scale for decimal in decimals)
        _require((digits := scale + max(decimal.precision - decimal.scale for decimal in decimals)) <= 38)
        kind = pa.decimal128(digits, scale)
    else:
        _require(kinds and all(map(_is_number, kinds)))
        return list(map(_as_double, values))
    return [value.cast(kind, safe=False) for value in values]


def _is_number(kind: pa.DataType) -> bool:
    return kind in _WIDENING or types.is_decimal(kind)


def _as_decimal(kind: pa.DataType) -> pa.DataType:
    return pa.decimal128(_DIGITS[kind]) if kind in _DIGITS else kind


def _as_double(value: Value) -> Value:
    """Arrow rounds a decimal to the nearest double only by way of its text."""
    return (value.cast(pa.string()) if types.is_decimal(value.type) else value).cast(pa.float64(), safe=False)


def _less(left: Value, right: Value) -> Value:
    """To Spark, NaN is the largest number."""
    left, right = _alike(left, right)
    is_less = pc.less(left, right)
    return pc.or_(is_less, pc.and_not(pc.is_nan(right), pc.is_nan(left))) if types.is_floating(left.type) else is_less


def _equal(left: Value, right: Value) -> Value:
    left, right = (right, left) if right.type == pa.bool_() else (left, right)
    if left.type == pa.bool_() and _is_number(right.type):
        left = left.cast(pa.int8())
    if left.type == pa.bool_() and right in (pa.scalar("true"), pa.scalar("false")):
        right = as_truths(right)
    left, right = _alike(left, right)
    is_equal = pc.equal(left, right)
    return pc.or_(is_equal, pc.and_(pc.is_nan(left), pc.is_nan(right))) if types.is_floating(left.type) else is_equal


def _same(left: Value, right: Value) -> Value:
    return pc.coalesce(_equal(left, right), pc.and_(pc.is_null(left), pc.is_null(right)))


def _is(value: Value, constant: Value) -> Value:
    return _same(truth(value), constant) if constant.is_valid else pc.is_null(value)


def _is_in(value: Value, *options: Value) -> Value:
    if types.is_floating(value.type) or not all(isinstance(one, pa.Scalar) and one.is_valid for one in options):
        return reduce(pc.or_kleene, (_equal(value, option) for option in options))
    return pc.if_else(pc.is_valid(value), pc.is_in(value, pa.array(options, value.type)), None)


def _like(text: Value, pattern: Value, ignore_case: bool = False) -> Value:
    _require(text.type == pattern.type == pa.string() and isinstance(pattern, pa.Scalar))
    _require((written := pattern.as_py()) and written.isascii())
    if ignore_case:  # Java makes two letters of this one.
        text, written = pc.utf8_lower(pc.replace_substring(text, "İ", "i\u0307")), written.lower()
    return pc.match_like(text, written)


def _arithmetic(operation: Callable[..., Value], *operands: Value) -> Value:
    _require(all(_is_number(operand.type) for operand in operands))
    kinds = [operand.type for operand in operands]
    if any(map(types.is_floating, kinds)) or not any(map(types.is_decimal, kinds)):
        return operation(*_alike(*operands))
    _require(sum(_as_decimal(kind).precision + 1 for kind in kinds) < 38)  # Spark would round a longer result.
    return operation(*(operand.cast(_as_decimal(operand.type)) for operand in operands))


def _divide(left: Value, right: Value) -> Value:
    _require(_is_number(left.type) and _is_number(right.type) and not types.is_decimal(_alike(left, right)[0].type))
    return pc.divide(_as_double(left), pc.if_else(pc.equal(divisor := _as_double(right), 0), None, divisor))


_OPERATORS: dict[type[exp.Expr], Callable[..., Value]] = {
    exp.Paren: lambda value: value,
    exp.Not: lambda value: pc.invert(truth(value)),
    exp.And: lambda *values: reduce(pc.and_kleene, map(truth, values)),
    exp.Or: lambda *values: reduce(pc.or_kleene, map(truth, values)),
    exp.EQ: _equal,
    exp.NEQ: lambda left, right: pc.invert(_equal(left, right)),
    exp.NullSafeEQ: _same,
    exp.NullSafeNEQ: lambda left, right: pc.invert(_same(left, right)),
    exp.LT: _less,
    exp.GT: lambda left, right: _less(right, left),
    exp.LTE: lambda left, right: pc.invert(_less(right, left)),
    exp.GTE: lambda left, right: pc.invert(_less(left, right)),
    exp.Is: _is,
    exp.Like: _like,
    exp.ILike: lambda text, pattern: _like(text, pattern, ignore_case=True),
    exp.Add: lambda *values: _arithmetic(pc.add, *values),
    exp.Sub: lambda *values: _arithmetic(pc.subtract, *values),
    exp.Mul: lambda *values: _arithmetic(pc.multiply, *values),
    exp.Neg: lambda value: _arithmetic(pc.negate, value),
    exp.Div: _divide,
}
