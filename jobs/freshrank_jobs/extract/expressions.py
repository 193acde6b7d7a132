"""Parses numbers that are logged as text, and evaluates the spec's SQL expressions."""

import re
from collections.abc import Mapping

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql
from pyspark.sql.types import StringType

from freshrank.spec.logs import Logs
from freshrank.spec.names import mentioned
from freshrank_jobs.extract.frames import column, own_columns, require, translate_errors

TYPING_SAMPLE_ROWS = 1000
MISSING_NUMBERS = ["", "na", "n/a", "nan", "null", "none", r"\n"]
# 1,250 is either a thousand and more, or one and a bit. And where there is 1.250,5, so is 1.250.
AMBIGUOUS_COMMA = r"^(?=.*,)\s*[-+]?[1-9]\d{0,2}([.,]\d{3})+([.,]\d+)?\s*$"
_COMPUTES = re.compile(
    r"[-+*/%<>=]|\b(not|and|or|in|between|when|if|abs|ceil|exp|floor|greatest|least|ln|log\w*|pow|round|sqrt)\b",
    re.IGNORECASE,
)


def is_given(text: Column) -> Column:
    return ~sql.lower(sql.trim(text)).isin(MISSING_NUMBERS)


def with_point(text: Column, logs: Logs) -> Column:
    """Rewrite a number's text with a decimal point and no grouping. Ambiguous text stays, and so fails to parse."""
    if logs.decimal:
        group = re.escape("." if logs.decimal == "," else ",")
        grouped = text.rlike(rf"^\s*[-+]?[1-9]\d{{0,2}}({group}\d{{3}})+({re.escape(logs.decimal)}\d*)?\s*$")
        plain = sql.when(grouped, sql.regexp_replace(text, group, "")).otherwise(text)
        return sql.translate(plain, ",", ".") if logs.decimal == "," else plain
    return sql.when(text.contains(",") & ~text.rlike(AMBIGUOUS_COMMA), sql.translate(text, ",", ".")).otherwise(text)


def evaluated(frame: DataFrame, sources: Mapping[str, tuple[str, str]], logs: Logs, where: str) -> DataFrame:
    """Add a column for each key of `sources`, whose value is a description for errors and a column or expression."""
    expressions = [source for _, source in sources.values() if source not in frame.columns]
    typed = _typed(
        frame, [each for each in expressions if _COMPUTES.search(re.sub(r"'[^']*'|`[^`]*`", "", each))], logs
    )
    kept = {name: f"__as_logged_{at}" for at, name in enumerate(typed)}
    seen = frame.withColumns({alias: column(name) for name, alias in kept.items()} | typed) if typed else frame
    values = {}
    for target, (role, source) in sources.items():
        if source.isidentifier():
            require(frame, [source], where)
        with translate_errors(f"{role} ({source}) does not work on {where}", "Correct it in the spec."):
            values[target] = column(kept.get(source, source)) if source in frame.columns else sql.expr(source)
            seen.withColumn(target, values[target])
    return seen.withColumns({name: sql.col(alias) for name, alias in kept.items()} | values).drop(*kept.values())


def _typed(frame: DataFrame, expressions: list[str], logs: Logs) -> dict[str, Column]:
    """Convert the used text columns that hold numbers or truth values, because as text "0.5" > 0 is false."""
    used = set(mentioned(expressions))
    texts = [
        name for name in own_columns(frame) if name in used and isinstance(frame.schema[name].dataType, StringType)
    ]
    if not texts:
        return {}
    numbers = {name: with_point(column(name), logs).cast("decimal(38,18)") for name in texts}
    tests = []
    for name in texts:
        text = column(name)
        signs = numbers[name].isNotNull(), sql.lower(text).isin("true", "false"), text.rlike(r"^0\d")
        tests.append(
            sql.array(*(sql.coalesce(sql.avg(sql.when(is_given(text), s.cast("int"))), sql.lit(0)) for s in signs))
        )
    with translate_errors("Cannot read the logs", "Repair or replace that file.", only_files=True):
        found = frame.limit(TYPING_SAMPLE_ROWS).select(*tests).collect()[0]
    typed = {}
    for name, (numeric, truth, padded) in zip(texts, found, strict=True):
        if truth > 0.5 or (numeric > 0.5 and not padded):
            typed[name] = column(name).cast("boolean") if truth > 0.5 else numbers[name]
    return typed
