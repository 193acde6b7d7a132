"""Declares the commands and maps errors to exit codes. A command's own module is imported only when it runs."""

import getpass
import logging
import sys
import traceback
from pathlib import Path
from typing import Annotated

import typer

from freshrank import __version__
from freshrank.errors import FreshrankError, InputError, error_summary
from freshrank.periods import parse_period, periods_between
from freshrank.settings import Settings, load_settings
from freshrank.spec.loading import load_spec
from freshrank.startup import start_lean, unwind_when_stopped
from freshrank_jobs.cli.console import progress, results
from freshrank_jobs.local.services import Ports, recorded_stack
from freshrank_jobs.simulate import Workload

app = typer.Typer(
    help="Retrains click and feed ranking models every day. Start with `freshrank demo` or `freshrank init`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _require_reason(reason: str) -> str:
    if not reason.strip():
        raise InputError("--reason is empty. Say why, for whoever reads the record.")
    return reason.strip()


def _with_stack() -> Settings:
    """Load the settings with the addresses of `freshrank up` filled in, so that alerts can link to them."""
    settings = load_settings()
    stack = recorded_stack(settings)
    return stack.fill_in(settings) if stack else settings


SpecFile = Annotated[Path, typer.Argument(metavar="SPEC", help="The pipeline's YAML file.")]
Day = Annotated[
    str, typer.Option(metavar="YYYY-MM-DD", help="The day of logs; for hourly logs, an hour: 2026-01-31T05.")
]
Reason = Annotated[str, typer.Option(help="Why. It is kept, with your user name.", callback=_require_reason)]
By = Annotated[str, typer.Option(default_factory=getpass.getuser, show_default=False, help="Who decided, if not you.")]
HeldVersion = Annotated[int, typer.Argument(metavar="VERSION", help="As `freshrank status` names it.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="On loopback. 0 picks a free one.")]
FirstDay = Annotated[str, typer.Option("--from", metavar="YYYY-MM-DD", help="The first day to score.")]
IfLive = Annotated[int | None, typer.Option(metavar="VERSION", min=1, help="Do nothing unless this one is live.")]
AsJson = Annotated[bool, typer.Option("--json", help="For programs.")]
LastDay = Annotated[str | None, typer.Option(metavar="YYYY-MM-DD", help="Go on, day by day, through this one.")]


def _show_version(asked: bool) -> None:
    if asked:
        print(f"freshrank {__version__}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


@app.command()
def demo() -> None:
    """Simulate a few days of feed logs, run the DAG for each, and get a served prediction."""
    from freshrank_jobs.cli.demo import run_demo

    raise typer.Exit(run_demo(_with_stack()))


@app.command()
def init(
    logs: Annotated[str, typer.Argument(metavar="LOGS", help="A file, folder, glob or table: a path or a URL.")],
    label: Annotated[str, typer.Option(metavar="EXPR", help="A column, or a condition such as 'rating >= 4'.")],
    time: Annotated[str | None, typer.Option(metavar="COLUMN", help="Each row's time, if it cannot be told.")] = None,
    time_format: Annotated[str | None, typer.Option(metavar="PATTERN", help="Such as 'd/M/yyyy H:mm'.")] = None,
    delimiter: Annotated[str | None, typer.Option(metavar="TEXT", help=r"Between fields. A tab is '\t'.")] = None,
    columns: Annotated[str | None, typer.Option(metavar="A,B,C", help="Names, where there is no header.")] = None,
    decimal: Annotated[str | None, typer.Option(metavar="MARK", help="The decimal mark: , or .")] = None,
) -> None:
    """Print a spec for these logs."""
    from freshrank_jobs.cli.init import drafted_spec

    names = [name.strip() for name in columns.split(",")] if columns else None
    layout = {"delimiter": delimiter and delimiter.replace(r"\t", "\t"), "columns": names, "decimal": decimal}
    print(drafted_spec(load_settings(), logs, label, {"time": time, "time_format": time_format, **layout}))


@app.command()
def check(
    spec: SpecFile,
    day: Annotated[str | None, typer.Option(metavar="YYYY-MM-DD", help="By default, the newest.")] = None,
) -> None:
    """Try the spec on the first rows of a day, and try each part of the deployment. Trains nothing."""
    loaded = load_spec(spec)
    from freshrank_jobs.cli.check import check_deployment

    raise typer.Exit(check_deployment(_with_stack(), spec, loaded, day and parse_period(day)))


@app.command()
def run(
    spec: SpecFile,
    day: Day,
    to: LastDay = None,
    full: Annotated[bool, typer.Option("--full", help="Start the first day from nothing.")] = False,
    partial: Annotated[bool, typer.Option("--partial", help="Learn a day whose logs are not complete.")] = False,
) -> None:
    """Run the DAG for these days of logs. No server need be up."""
    days = periods_between(day, to or day, (loaded := load_spec(spec)).logs.hourly)
    from freshrank_jobs.cli.preflight import require_complete, require_logs

    require_logs(settings := _with_stack(), loaded, days[0])
    if not partial:
        require_complete(loaded, days)
    from freshrank_jobs.cli.run import run_days

    raise typer.Exit(run_days(settings, spec, days, full))


@app.command()
def refresh(spec: SpecFile) -> None:
    """Renew the live model's counters, sequences and joined tables from the newest logs, without training."""
    from freshrank_jobs.cli.refresh import refresh_live

    refresh_live(_with_stack(), load_spec(spec))


@app.command()
def replay(
    spec: SpecFile,
    first: FirstDay,
    to: Annotated[str, typer.Option(metavar="YYYY-MM-DD", help="The last.")],
    full: Annotated[bool, typer.Option("--full", help="Retrain from nothing each day.")] = False,
    scores: Annotated[Path | None, typer.Option(dir_okay=False, help="A Parquet file for each row's score.")] = None,
) -> None:
    """Backtest: score each day with the day before's model, beside a frozen one. Touches nothing live."""
    from freshrank_jobs.cli.experiments import replay_days

    loaded = load_spec(spec)
    replay_days(load_settings(), loaded, periods_between(first, to, loaded.logs.hourly), full, scores)


@app.command()
def compare(
    specs: Annotated[list[Path], typer.Argument(metavar="SPEC...", help="The others are compared with the first.")],
    first: FirstDay,
    to: Annotated[str, typer.Option(metavar="YYYY-MM-DD", help="The last.")],
    changes: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="One more variant, of the first spec.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Replay variants on the same days, and say which is better. Touches nothing live."""
    from freshrank.state.experiments import Experiment

    experiment = Experiment.comparison(specs, changes or [], first, to)
    from freshrank_jobs.cli.experiments import compare_variants

    compare_variants(load_settings(), experiment, as_json)


@app.command()
def tune(
    spec: SpecFile,
    first: FirstDay,
    to: Annotated[str, typer.Option(metavar="YYYY-MM-DD", help="The last. The last third is kept for the verdict.")],
    trials: Annotated[int, typer.Option(min=1, max=1000, help="How many settings to try.")] = 20,
) -> None:
    """Search for better rates, sizes, regularisation and epochs, and print the best spec. Touches nothing live."""
    from freshrank.state.experiments import Experiment

    experiment = Experiment.search(spec, trials, first, to)
    from freshrank_jobs.cli.experiments import tune_spec

    tune_spec(load_settings(), experiment)


@app.command()
def explain(spec: SpecFile, as_json: AsJson = False) -> None:
    """Show what each feature is worth to the live model, and where that model is worst."""
    from freshrank_jobs.cli.explain import explain_live

    explain_live(load_settings(), load_spec(spec), as_json)


@app.command()
def rollback(
    spec: SpecFile,
    by: By,
    to: Annotated[int | None, typer.Option(metavar="VERSION", min=1, help="By default, the one before.")] = None,
    reason: Reason = "no reason given",
    keep_days: Annotated[bool, typer.Option("--keep-days", help="The data was sound: quarantine no day.")] = False,
    if_live: IfLive = None,
) -> None:
    """Put back a version that was live before. Later runs go on from that one."""
    from freshrank_jobs.cli.overrides import renewing_features, show_suspects
    from freshrank_jobs.release.overrides import roll_back

    settings, loaded = _with_stack(), load_spec(spec)
    with renewing_features(settings, loaded):
        release = roll_back(settings, loaded, to, by, reason, keep_days, if_live)
        results.print(f"Rolled back: version {release.version}, of {release.day}, is live.")
    show_suspects(settings, loaded)


@app.command()
def promote(
    spec: SpecFile,
    version: Annotated[int, typer.Argument(metavar="VERSION")],
    reason: Reason,
    by: By,
    if_live: IfLive = None,
) -> None:
    """Put a version live whatever the gate said of it, on record."""
    from freshrank_jobs.cli.overrides import renewing_features
    from freshrank_jobs.release import overrides

    settings, loaded = _with_stack(), load_spec(spec)
    with renewing_features(settings, loaded):
        release = overrides.promote(settings, loaded, version, by, reason, if_live)
        results.print(f"Promoted: version {release.version}, of {release.day}, is live.")


@app.command()
def approve(spec: SpecFile, version: HeldVersion, reason: Reason, by: By) -> None:
    """Let a held version go live, on record."""
    from freshrank_jobs.release import overrides

    release = overrides.approve(_with_stack(), load_spec(spec), version, by, reason)
    results.print(f"Approved: version {release.version}, of {release.day}, is live.")


@app.command()
def reject(spec: SpecFile, version: HeldVersion, reason: Reason, by: By) -> None:
    """Take a held version off the servers, on record."""
    from freshrank_jobs.release import overrides

    overrides.reject(_with_stack(), load_spec(spec), version, by, reason)
    results.print(f"Rejected: version {version} is off the servers.")


@app.command()
def exclude(spec: SpecFile, day: Day, reason: Reason, by: By, to: LastDay = None) -> None:
    """Keep days out of training and holdouts, on record."""
    from freshrank_jobs.cli.overrides import decide

    decide(load_settings(), load_spec(spec), "exclude", (day, to or day), by, reason)


@app.command()
def readmit(spec: SpecFile, day: Day, reason: Reason, by: By, to: LastDay = None) -> None:
    """Let days back in, on record, that were excluded, quarantined or refused by a data check."""
    from freshrank_jobs.cli.overrides import decide

    decide(load_settings(), load_spec(spec), "readmit", (day, to or day), by, reason)


@app.command()
def status(spec: SpecFile, as_json: AsJson = False) -> None:
    """Show what is live, and the runs."""
    from freshrank_jobs.cli.status import DAYS_SHOWN, read_status, show_status

    if as_json:
        print(read_status(load_settings(), load_spec(spec)).as_json())
    else:
        show_status(read_status(load_settings(), load_spec(spec), DAYS_SHOWN))


@app.command()
def predict(
    spec: SpecFile,
    file: Annotated[Path, typer.Argument(help="Raw rows: Parquet, CSV or JSON lines, or a folder of those.")],
    version: Annotated[int | None, typer.Option(min=1, help="By default, the live one.")] = None,
    keep: Annotated[list[str] | None, typer.Option(metavar="COLUMN", help="An id to put beside the scores.")] = None,
    output: Annotated[Path | None, typer.Option(help="Write Parquet here: a file, or for a folder a folder.")] = None,
) -> None:
    """Score raw rows, in order: one JSON line for each, or Parquet."""
    from freshrank_jobs.cli.predict import Prediction

    prediction = Prediction(load_settings(), load_spec(spec), file, version, keep or ())
    if output:
        results.print(f"Scored {prediction.write(output):,} rows, into {output}.")
    else:
        for line in prediction.lines():
            print(line)


@app.command()
def serve(port: Port = 8501, grpc_port: Port = 8500) -> None:
    """Serve the live models over TensorFlow Serving's REST and gRPC APIs, until interrupted."""
    from freshrank_jobs.cli.services import serve_models

    serve_models(load_settings(), port, grpc_port)


@app.command()
def up(
    specs: Annotated[list[Path] | None, typer.Argument(metavar="[SPEC]...", help="Besides those run before.")] = None,
    airflow_port: Port = 8080,
    mlflow_port: Port = 5000,
    serving_port: Port = 8501,
    grpc_port: Port = 8500,
) -> None:
    """Start Airflow, MLflow and the model server, and leave them running."""
    from freshrank_jobs.cli.services import start_stack

    ports = Ports(airflow=airflow_port, mlflow=mlflow_port, serving=serving_port, grpc=grpc_port)
    start_stack(load_settings(), specs or [], ports)


@app.command()
def down() -> None:
    """Stop all that `up` started. What is stored stays."""
    from freshrank_jobs.local import stack

    results.print("Stopped." if stack.down(load_settings()) else "Nothing was up.")


@app.command()
def watchdog(
    test: Annotated[bool, typer.Option("--test", help="Only send a page, and resolve it.")] = False,
    probe: Annotated[str | None, typer.Option(metavar="URL", help="Airflow, if not where browsers find it.")] = None,
    listen: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Keep running, and serve metrics.")] = None,
) -> None:
    """Page if Airflow or the state is down, a run has not begun or a model is stale."""
    from freshrank_jobs.cli.watchdog import keep_watching, page_everyone, watch_once

    if test:
        page_everyone(_with_stack())
    elif listen:
        keep_watching(_with_stack(), probe, listen)
    else:
        raise typer.Exit(watch_once(_with_stack(), probe))


@app.command()
def migrate() -> None:
    """Create or upgrade the state database's tables now. Otherwise the first task does."""
    from freshrank.state.workspace import open_database

    results.print(f"{open_database(load_settings(), '').address} is up to date.")


@app.command()
def simulate(
    folder: Annotated[Path, typer.Argument(help="A new folder for the logs and their spec.")],
    day: Day = "2026-01-01",
    to: LastDay = None,
    rows: Annotated[int, typer.Option(min=1, help="Rows a day.")] = 100_000,
    workload: Annotated[Workload, typer.Option(help="A social feed, news, or the benchmarks' logs.")] = Workload.FEED,
    seed: Annotated[int, typer.Option(min=0)] = 0,
) -> None:
    """Write simulated logs with a spec that reads them, and print the spec's path."""
    from freshrank_jobs.simulate.write import simulate as write_logs

    days = periods_between(day, to or day, hourly=False)
    results.print(str(write_logs(folder, workload, workload.value, days, rows, seed)))


def main() -> None:
    start_lean()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    unwind_when_stopped()
    logging.getLogger("freshrank").setLevel(logging.INFO)
    try:
        app()
    except FreshrankError as error:
        progress.print(str(error), style="red")
        sys.exit(error.exit_code)
    except OSError as error:
        progress.print(f"{error.strerror or error}: {error.filename or ''}".rstrip(": "), style="red")
        sys.exit(FreshrankError.exit_code)
    except Exception as error:
        log = load_settings().log_file("crash")
        log.write_text(traceback.format_exc(), encoding="utf-8")
        progress.print(f"Unexpected failure: {error_summary(error)} (the traceback is in {log})", style="red")
        sys.exit(FreshrankError.exit_code)
