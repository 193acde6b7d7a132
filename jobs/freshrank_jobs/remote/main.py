"""Runs `python -m MODULE ARGUMENTS` with the spec that Airflow has stored, since this machine lacks the spec's file.

Every version must understand this command line, so that it can refuse another version by name.
"""

import argparse
import runpy
import signal
import sys
import tempfile
from pathlib import Path

from freshrank import __version__
from freshrank.commands import SPEC
from freshrank.errors import FreshrankError, InputError
from freshrank.settings import load_settings
from freshrank.startup import unwind_when_stopped


def fetch_spec(version: str, stored: str, folder: Path) -> Path:
    if version != __version__:
        raise InputError(
            f"Airflow has freshrank {version}, and this image has freshrank {__version__}. Give both the same version."
        )
    from freshrank.state.workspace import open_workspace, stored_spec

    settings, (pipeline, name) = load_settings(), stored.split("/")
    text = stored_spec(open_workspace(settings, pipeline), name)
    if not (settings.bulk_storage or "storage" in settings.model_fields_set):
        raise InputError("What this process writes would be lost when it ends. Give it FRESHRANK_BULK_STORAGE.")
    (file := folder / f"{pipeline}.yaml").write_text(text, encoding="utf-8")
    return file


def main() -> int:
    unwind_when_stopped()  # The first process of a container would otherwise ignore the request.
    parser = argparse.ArgumentParser(description="Run a module for Airflow.")
    parser.add_argument("--version", required=True, help="of freshrank in Airflow")
    parser.add_argument("--spec", required=True, metavar="PIPELINE/DIGEST")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    try:
        with tempfile.TemporaryDirectory() as folder:
            file = fetch_spec(arguments.version, arguments.spec, Path(folder))
            sys.argv = [str(file) if each == SPEC else each for each in arguments.command]
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    except FreshrankError as error:
        print(error, file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        return 128 + signal.SIGTERM
    return 0


if __name__ == "__main__":
    sys.exit(main())
