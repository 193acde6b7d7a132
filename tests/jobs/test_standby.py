"""A module that the preloader forks must behave as if Python had been started for it."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from freshrank.preloaded import PRELOADER, module_command
from freshrank.settings import Settings
from freshrank_jobs.local.standby import standing_by
from tests.waiting import until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="nothing stands by elsewhere")
PROGRAM = """
import os, signal, sys, time
match sys.argv[1]:
    case "echo":
        os.write(int(sys.argv[2]), input().encode())
        print(__name__, os.getcwd(), os.environ["GREETING"], "tensorflow" in sys.modules)
        sys.exit(3)
    case "compute":
        import duckdb, tensorflow as tf
        from tensorflow.python.eager import context
        was_fresh = not getattr(context.context_safe(), "_physical_devices", None)  # Else it is too late to hide GPUs.
        print(was_fresh, int(tf.reduce_sum(tf.ones([900, 900]) @ tf.ones([900, 1]))), duckdb.sql("select 7").fetchall())
    case "refuse":
        sys.exit("No.")
    case "raise":
        raise KeyError("lost")
    case "die":
        os.kill(os.getpid(), signal.SIGKILL)
    case "wait":
        print(os.getpid(), flush=True)
        time.sleep(600)
"""


@pytest.fixture(scope="module")
def preloader(tmp_path_factory):
    (home := tmp_path_factory.mktemp("home")).joinpath("program.py").write_text(PROGRAM)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(home), os.pathsep)
        with standing_by(Settings(home=home), PRELOADER, "freshrank_jobs.local.preloader") as variables:
            patch.setenv(PRELOADER, variables[PRELOADER])
            yield


def run(*arguments, **options):
    return subprocess.run(module_command("program", *arguments), capture_output=True, text=True, timeout=200, **options)


def test_it_has_the_callers_files_folder_and_environment_and_the_frameworks(preloader, tmp_path):
    with (tmp_path / "passed").open("w") as passed:
        given = {"input": "a line", "cwd": tmp_path, "env": os.environ | {"GREETING": "hello"}}
        done = run("echo", str(passed.fileno()), pass_fds=[passed.fileno()], **given)
    assert (done.returncode, done.stdout) == (3, f"__main__ {tmp_path} hello True\n")
    assert (tmp_path / "passed").read_text() == "a line"


def test_the_frameworks_work_after_the_fork(preloader):
    assert run("compute").stdout == "True 810000 [(7,)]\n"


@pytest.mark.parametrize(("how", "code", "said"), [("refuse", 1, "No.\n"), ("raise", 1, "'lost'\n"), ("die", -9, "")])
def test_the_caller_ends_as_the_module_did(preloader, how, code, said):
    done = run(how)
    assert done.returncode == code
    assert done.stderr.endswith(said)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_killing_the_caller_kills_the_module(preloader, number):
    with subprocess.Popen(module_command("program", "wait"), stdout=subprocess.PIPE) as caller:
        pid = int(caller.stdout.readline())
        assert pid != caller.pid
        caller.send_signal(number)
    until(lambda: not psutil.pid_exists(pid))


def test_a_standby_that_could_not_start_is_named(tmp_path, monkeypatch):
    with standing_by(Settings(home=tmp_path), PRELOADER, "no_such_module") as variables:
        monkeypatch.setenv(PRELOADER, variables[PRELOADER])
        done = run("refuse")
    assert done.returncode == 1
    assert "See standby.log" in done.stderr
    assert "no_such_module" in (tmp_path / "logs/standby.log").read_text()
