"""`freshrank predict` scores a file. It reads rows with extraction's code, so they mean the same as in training."""

import json
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import pyarrow as pa

from freshrank.clients.serving import ServingClient
from freshrank.errors import InputError, PermanentError
from freshrank.features.multi import IdList
from freshrank.features.sequences import ItemSequence
from freshrank.features.vectors import Vector
from freshrank.history.samples import from_the_snapshot
from freshrank.lifecycle.plan import Plan
from freshrank.logs.faults import faults_of
from freshrank.logs.formats import format_of, open_file
from freshrank.logs.logged_column import require_columns
from freshrank.logs.rejections import Rejection
from freshrank.logs.sources import list_files, list_snapshots
from freshrank.logs.times import needs_spark
from freshrank.logs.wanted import Wanted
from freshrank.records.conversion import model_inputs, request_times, with_text_ids
from freshrank.records.schema import Schema
from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank.spec.features import REQUEST_TIME
from freshrank.spec.logs import Logs, Table
from freshrank.spec.names import mentioned
from freshrank.state.opening import open_workspace
from freshrank.state.releases import ReleaseLog
from freshrank.state.runs import Run
from freshrank.state.snapshots import live_snapshot
from freshrank_jobs.extract.batches import times_of
from freshrank_jobs.extract.inventory import Inventory
from freshrank_jobs.extract.partitioning import concatenated
from freshrank_jobs.extract.reading import in_plain_types
from freshrank_jobs.local.spark_session import quiet_spark
from freshrank_jobs.release.servers import model_server

# This stays under the 1,000 rows that a batching server accepts by default.
ROWS_A_REQUEST = 500
# Rows are joined to the newest snapshot of a table, as a request would be.
_LATEST = "9999-12-31"


def predict_file(settings: Settings, spec: Spec, file: Path) -> Iterator[str]:
    if not file.is_file():
        raise InputError(f"There is no file {file}. Give a Parquet, CSV or JSON lines file of rows to score.")
    champion = ReleaseLog(open_workspace(settings, spec.name)).live
    if champion is None:
        raise PermanentError(
            f"No model of {spec.name} is live. `freshrank run` makes one; `status` tells of past runs."
        )
    # The spec may have been edited since: what counts is what the live model takes.
    run = Run(open_workspace(settings, spec.name), champion.run)
    trained = run.brief_plan.spec if run.has(Plan) else spec
    names = (schema := Schema.of(trained)).served_inputs
    if not file.stat().st_size:
        return
    with model_server(settings) as url:
        server = ServingClient.each(url, spec.name)[0]
        rows = raw_inputs(settings, spec.logs.model_copy(update={"derive": trained.logs.derive}), schema, file)
        snapshot = live_snapshot(run.workspace) if trained.serving.sent and len(rows) else None
        remembered = from_the_snapshot(snapshot.bundle(run.workspace, trained), rows) if snapshot else {}
        for start in range(0, len(rows), ROWS_A_REQUEST):
            chunk = rows.slice(start, ROWS_A_REQUEST)
            columns = {name: schema.as_sent(column, chunk[name].to_pylist()) for column, name in names.items()}
            columns |= {name: values[start : start + ROWS_A_REQUEST] for name, values in remembered.items()}
            for scores in zip(*server.predict(columns, schema.labels).values(), strict=True):
                yield json.dumps(dict(zip(schema.labels, scores, strict=True)))


def raw_inputs(settings: Settings, logs: Logs, schema: Schema, file: Path) -> pa.Table:
    """Return the model's inputs for each row of the file, in order. Missing columns come from joined tables."""
    names, where = [name for name in schema.served_inputs if name in schema.features.columns], str(file)
    lists = [name for name in names if isinstance(schema.logged[name], IdList | ItemSequence | Vector)]
    inventory = Inventory(Wanted([*logs.mentioned_columns, *names], lists))
    reader = inventory.reader(_layout(file, logs, names), {_LATEST: list_files(str(file.resolve()))})
    present, joined = set(reader.columns), []
    for join in logs.joins:
        if join.keys.keys() <= present and not present.issuperset(names):
            listing = list_snapshots(join, [_LATEST])[_LATEST]
            joined.append((join, inventory.reader(join, {listing.path: listing}), {_LATEST: listing.path}))
            present |= set(joined[-1][1].columns)
    derive = _needed(logs.derive, names, present)
    require_columns([*present, *derive], names, where)
    found = reader.read(range(len(reader.parts)))
    patterned = bool(schema.features.time) and needs_spark(logs) and logs.time in present
    if joined or derive or patterned:
        from freshrank_jobs.extract.frames import CANNOT_READ, configure, translate_errors
        from freshrank_jobs.extract.joins import Lookup
        from freshrank_jobs.extract.shaping import Shaper

        configure(spark := quiet_spark(settings, file.stat().st_size), logs)
        own = logs.model_copy(update={"derive": derive, "where": None})
        shaper = Shaper(
            spark, own, [Lookup(*each) for each in joined], {}, [*names, *[logs.time or ""] * patterned], where
        )
        with translate_errors(*CANNOT_READ):
            found = reader.completed([in_plain_types(shaper.of_parts(reader, False).toArrow())])
    tables = list[pa.Table]()
    for _, rows in found:
        inputs, problems = model_inputs(rows, schema, names, logs, where)
        if (faults := faults_of(rows, problems)).null_count < len(rows):
            at = faults.is_valid().index(True).as_py()
            rejection = Rejection.from_code(faults[at].as_py())
            raise InputError(f"Row {sum(map(len, tables)) + at + 1} of {file}: {rejection}. Correct or remove it.")
        if schema.features.time:  # A row that has no time is scored as of now.
            inputs[schema.inputs[REQUEST_TIME]] = request_times(times_of(rows, logs))
        tables.append(with_text_ids(pa.table(inputs)))
    return concatenated(tables) if tables else pa.table({})


def _needed(derive: Mapping[str, str], inputs: Collection[str], present: set[str]) -> dict[str, str]:
    needed = set(inputs) - present
    for name, expression in reversed(list(derive.items())):
        needed |= set(mentioned([expression])) - present if name in needed else set()
    # One that takes the place of a logged column is worked out from that, as it was in training.
    return {n: source for n, source in derive.items() if n in needed or (n in present and n in mentioned([source]))}


def _layout(file: Path, logs: Logs, wanted: list[str]) -> Table:
    """Describe the file by its own header if it has one, and otherwise by the layout of the logs."""
    own = Table(path=str(file), encoding=logs.encoding)
    if format_of(file, logs.encoding) == "csv":
        for table in (own.model_copy(update={"delimiter": logs.delimiter}), own):
            if set(open_file(file, "csv", table, Wanted(wanted)).schema.names) & set(wanted) - {""}:
                return table
    return own.model_copy(update={"delimiter": logs.delimiter, "columns": logs.columns})
