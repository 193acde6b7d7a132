"""Runs the stages of one day, killing each with SIGKILL just before each write that it has not yet been killed at.

`python -m tests.jobs.killer SPEC DAY FOLDER FIRST_STAGE SOURCE`. It forks, so that the frameworks are imported once.
"""

import functools
import os
import signal
import sys
import traceback
from pathlib import Path

import mlflow.store.model_registry.sqlalchemy_store
import mlflow.store.tracking.sqlalchemy_store
import sqlalchemy as sa
from pyspark import SparkConf, SparkContext
from pyspark.java_gateway import launch_gateway

from freshrank.clients import spark
from freshrank.settings import Settings
from freshrank.spec.loading import load_spec
from freshrank.state.workspace import SQLITE_FILE
from freshrank.storage.documents import digest
from freshrank_jobs.context import Context
from freshrank_jobs.release.overrides import roll_back
from freshrank_jobs.spark import local_session
from freshrank_jobs.stages.runner import run_stage
from freshrank_jobs.training import served_model as loading  # noqa: F401
from tests.builders import STAGES

REGISTRY_WRITES = ("create_", "log_", "set_", "finalize_", "delete_")


def arm(seen):
    """A write is known by the lines of freshrank that lead to it."""

    def writing(what):
        frames = [(f.f_code.co_name, f.f_lineno) for f, _ in traceback.walk_stack(sys._getframe()) if ours(f)]
        point = seen / f"{what}-{digest(frames)}"
        if frames and not point.exists():
            point.touch()
            os.kill(os.getpid(), signal.SIGKILL)

    def ours(frame):
        return frame.f_globals.get("__name__", "").startswith("freshrank")

    def is_state(connection):
        return connection.engine.url.database.endswith(SQLITE_FILE)

    def on_event(event, arguments):
        # Two frames up is whoever called pathlib.
        if event in ("os.rename", "os.remove") and ours(sys._getframe(2)) and Path(arguments[0]).exists():
            writing(event)

    def guarded(name, real):
        return functools.wraps(real)(lambda *arguments, **options: writing(name) or real(*arguments, **options))

    sys.addaudithook(on_event)
    sa.event.listen(sa.Engine, "commit", lambda connection: is_state(connection) and writing("commit"))
    for name in dir(mlflow.MlflowClient):
        if name.startswith(REGISTRY_WRITES):
            setattr(mlflow.MlflowClient, name, guarded(name, getattr(mlflow.MlflowClient, name)))


def until_it_ends(work, seen):
    seen.mkdir()
    result = seen.with_suffix(".result")
    while True:
        if not (child := os.fork()):
            try:
                arm(seen)
                result.write_text(str(work()))
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        if (code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
            return sys.exit(f"{seen.name} failed") if code else result.read_text()


def main(spec_file, day, folder, first, source):
    settings, spec = Settings(), load_spec(Path(spec_file))
    if first == "rollback":
        until_it_ends(lambda: roll_back(settings, spec, int(source), "on-call", "a test"), Path(folder, first))
        return
    # One JVM serves every driver, each of which stops what the last one left.
    os.environ.update(spark.ENVIRONMENT)
    jvm = launch_gateway(SparkConf().setAll(spark.conf(0).items())).gateway_parameters
    os.environ |= {"PYSPARK_GATEWAY_PORT": str(jvm.port), "PYSPARK_GATEWAY_SECRET": jvm.auth_token}
    for stage in STAGES[STAGES.index(first) :]:

        def work(stage=stage, source=source):
            if stage == "extract":
                SparkContext._ensure_initialized()
                conf = SparkConf().setMaster("local").setAppName("left behind")
                SparkContext._jvm.org.apache.spark.SparkContext.getOrCreate(conf._jconf).stop()
                local_session(settings, 0)
            return run_stage(stage, Context(settings, spec, day, source))

        source = until_it_ends(work, Path(folder, stage))


if __name__ == "__main__":
    main(*sys.argv[1:])
