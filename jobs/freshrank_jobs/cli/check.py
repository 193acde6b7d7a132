"""`freshrank check` tries a spec on a sample of the logs, and tries each service that a run needs."""

import json
import os
import subprocess
import sys
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from rich.table import Table
from rich.text import Text

from freshrank.data_checks import findings
from freshrank.errors import FreshrankError, InputError
from freshrank.labels import UNKNOWN_LABEL
from freshrank.logs.source import Source
from freshrank.operations.service_checks import report
from freshrank.periods import Period, period_before
from freshrank.records.interface import RANK, Signatures
from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank_jobs.cli.console import progress, results
from freshrank_jobs.extract import rejects
from freshrank_jobs.extract.survey import DaySurvey
from freshrank_jobs.onboarding.preview import Preview
from freshrank_jobs.spark import local_session

SHOWN_ROWS = 3
_AIRFLOWS_DATABASE = "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN"


def check_deployment(settings: Settings, file: Path, spec: Spec, day: Period | None) -> int:
    """Return the exit code. Airflow's side is tried by the plugin, if this machine has a team's own Airflow."""
    airflows_side = [sys.executable, "-Pm", "freshrank_airflow.cli", "check", str(file), *[f"--day={day}"] * bool(day)]
    if settings.pods:
        return subprocess.call(airflows_side)
    config = Path(os.environ.get("AIRFLOW_HOME", "~/airflow")).expanduser() / "airflow.cfg"
    has_airflow = "FRESHRANK_AIRFLOW_URL" in os.environ and (config.exists() or _AIRFLOWS_DATABASE in os.environ)
    code = subprocess.call(airflows_side) if has_airflow else 0
    check_spec(settings, spec, day)
    return code


def check_spec(settings: Settings, spec: Spec, day: Period | None) -> None:
    logs, source = spec.logs, Source(spec.logs)
    begun = list(filter(source.has_begun, source.periods()))
    if logs.in_day_files and not (begun or day):
        raise InputError(
            f"No day of logs is at {logs.path}. Check logs.path, where {{day}} stands for a date such as 2026-01-03, "
            "20260103 or 2026/01/03. For another order, write {year}, {month} and {day} apart."
        )
    day = day or (begun[-1] if begun else period_before(datetime.now(UTC) - logs.delay, logs.timezone, logs.hourly))
    with progress.status("Reading the first rows"):
        preview = Preview.of(spec, day, partial(local_session, settings, 0))
    days, tally = begun or preview.days, preview.tally
    among = "" if begun or preview.is_whole else " in the rows tried"
    results.print(f"{'Hours' if logs.hourly else 'Days'}{among}: {len(days)}, from {days[0]} to {days[-1]}")
    which = f"{'All' if preview.is_whole else 'The first'} {tally.rows + tally.filtered:,} rows"
    which += f" of {day}" * logs.by_day
    results.print(
        f"{which}: {tally.kept:,} kept, {tally.filtered:,} filtered, {tally.rejected.total():,} unusable, "
        f"{tally.duplicates:,} duplicates"
    )
    for reason, rows in tally.rejected.most_common():
        example = next(rejects.example(row) for row in tally.rejects if row.rejection == reason)
        results.print(f"  {reason} in {rows:,}. For example, {example}")
    results.print(f"Labels: {', '.join(_label(tally, *entry) for entry in preview.label_rates().items())}\n")
    for note in [*preview.notes, *([source.offset_remark(offset)] if (offset := source.offset(day)) else [])]:
        results.print(f"Warning: {note}\n", style="yellow")
    for finding in findings(rejects.profile_of(spec, tally), [], spec.checks.ignore):
        if finding.check != "rejected" and not finding.passed:
            raise InputError(f"The data check `{finding.check}` would stop a run: {finding.detail}.")
    for row in preview.first_rows(SHOWN_ROWS):
        results.print(json.dumps(row, ensure_ascii=False))
    results.print(f"\nThe first as a request to the model server:\n{json.dumps(preview.request(), ensure_ascii=False)}")
    _show_what_to_send(preview.signatures)
    table = Table("feature", "kind", "missing", "values", box=None, pad_edge=False)
    for name, kind, missing, sketch in preview.features():
        table.add_row(Text(name), kind, f"{missing:.1%}", Text(sketch))
    results.print()
    results.print(table)
    if counted := [feature.name for feature in preview.signatures.schema.from_history]:
        results.print(f"A run computes these from earlier rows, so they are not shown: {', '.join(counted)}")
    results.print()
    from freshrank_jobs.onboarding.services import (
        checks_of_services,  # Its imports would delay a message about the spec.
    )

    failed = report(checks_of_services(settings, spec.name), results.print)
    if failed:
        raise FreshrankError(f"The spec fits the logs, but these do not work: {', '.join(failed)}.")


def _label(tally: DaySurvey, name: str, rate: float) -> str:
    nulls = tally.outcomes[None, name, UNKNOWN_LABEL]
    return f"{name} {rate:.2%}" + f" (null in {nulls:,} rows, which do not count for it)" * bool(nulls)


def _show_what_to_send(signatures: Signatures) -> None:
    sent = signatures.inputs(RANK)
    results.print(f"\nA caller of `{RANK}` sends these, each once or for every candidate: {', '.join(sent.values())}")
    joined = [column for table in signatures.tables for column in table.columns]
    if carried := [*joined, *(part.name for part in signatures.schema.from_history if part.name not in sent)]:
        results.print(f"The served model looks up the rest: {', '.join(carried)}")
