"""Evaluates a label on a sample. DuckDB takes plain comparisons, since Spark takes ten seconds to start."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import pyarrow as pa

from freshrank.errors import InputError, error_summary
from freshrank.logs.ids import as_ids
from freshrank.logs.logged_column import require_columns
from freshrank.logs.numbers import as_numbers
from freshrank.spec.logs import Logs
from freshrank.spec.names import mentioned
from freshrank_jobs.extract.sql_uses import Use, plain_columns, uses

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


def evaluated(
    label: str, rows: pa.Table, logs: Logs, where: str, start_spark: Callable[[], "SparkSession"]
) -> pa.Array:
    if label in rows.column_names:
        return rows[label].combine_chunks()
    require_columns(rows.column_names, plain_columns(label) or [], where)
    found = [use for use in uses(label) if use.path[0] in rows.column_names]
    is_clear = all(_is_clear(rows, use) for use in found)
    if plain_columns(label) and is_clear:
        import duckdb

        text, typed = label, {}
        for at, use in enumerate(reversed(found)):
            values, text = rows[use.name].combine_chunks(), f"{text[: use.start]}c{at}{text[use.stop :]}"
            if values.type == pa.string() and use.kind != "text":
                values = as_ids(values)[0] if use.kind == "id" else as_numbers(values, logs.decimal)[0]
            typed[f"c{at}"] = values
        try:
            return duckdb.from_arrow(pa.table(typed)).project(text).to_arrow_table()[0].combine_chunks()
        except duckdb.Error as error:
            cause = error_summary(error).rstrip(".")
            raise InputError(f"The label ({label}) does not work on {where}: {cause}. Correct --label.") from None
    from freshrank_jobs.extract.expressions import Evaluator
    from freshrank_jobs.extract.frames import frame_of_rows

    frame = frame_of_rows(start_spark(), rows, mentioned([label]), logs)
    return Evaluator(logs, where).evaluated(frame, "__label", "the label", label).toArrow()["__label"].combine_chunks()


def _is_clear(rows: pa.Table, use: Use) -> bool:
    if use.name not in rows.column_names:
        return False
    return use.kind in ("text", "id", "number") or (use.kind == "unclear" and rows[use.name].type != pa.string())
