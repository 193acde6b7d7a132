"""Runs `train` or `evaluate` on several workers, on this host or on those that an engine starts and numbers.

The engines are an Indexed Job's pods and Spark's barrier tasks. Host 0 runs the stage and opens a rendezvous, at which
the others join. Each host starts its workers and watches them. When one dies the others would wait for ever, so all
are stopped.
"""

import logging
import os
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Literal

import psutil

from freshrank.errors import FreshrankError, InputError, error_summary
from freshrank.evaluation.results import Evaluation
from freshrank.settings import Settings
from freshrank.startup import PARENT
from freshrank.state.database import LeaseBusyError
from freshrank.state.journal import Failure, Journal
from freshrank.state.runs import Run, Training
from freshrank.state.workspace import Workspace, open_workspace
from freshrank.storage.documents import Document, digest
from freshrank_jobs.context import Context

POLL_SECONDS = 0.1
WorkerStage = Literal["train", "evaluate"]
# Barrier tasks start together, so the first one's rendezvous opens soon or never.
SECONDS_TO_OPEN = 120
log = logging.getLogger("freshrank")
SECONDS_TO_JOIN = 600
PASSED_ON = {
    "storage",
    "bulk_storage",
    "train_address",
    "table_memory",
    "cache_size",
    "checkpoint_seconds",
    "profile",
}
Workers = dict[int, subprocess.Popen[bytes]]


class TrainingRequest(Document):
    KIND = "training_request"

    run: str
    hosts: int
    workers: int  # on each host
    lease_token: str  # of the stage's lease, which every worker's writes depend on
    stage: WorkerStage = "train"


class Message(Document):
    """What a host or a worker tells the others."""

    KIND = "rendezvous_message"

    address: str | None = None
    failure: Failure | None = None


@dataclass(frozen=True)
class Rendezvous:
    """Where the workers of one attempt post their ports and errors. A host holds a lease while it takes part.

    Host H has the ranks that start at H times `workers`.
    """

    workspace: Workspace
    id: str

    @classmethod
    @contextmanager
    def open(
        cls, stage: WorkerStage, run: Run, settings: Settings, lease_token: str, name: str | None
    ) -> Iterator["Rendezvous"]:
        """Post a request for workers, as host 0, and withdraw it when the block ends. An engine gives the `name`."""
        rendezvous = cls(run.workspace, name or uuid.uuid4().hex[:12])
        for earlier in run.workspace.documents.names(TrainingRequest):
            if not (killed := cls(run.workspace, earlier)).is_present(0):
                killed._close()
        request = TrainingRequest(
            run=run.name,
            hosts=settings.train_hosts,
            workers=settings.train_workers,
            lease_token=lease_token,
            stage=stage,
        )
        try:
            with rendezvous.joined_as(0):
                run.workspace.documents.put(rendezvous.id, request)
                yield rendezvous
        finally:
            rendezvous._close()

    @property
    def is_open(self) -> bool:
        return self.workspace.documents.has(TrainingRequest, self.id) and self.is_present(0)

    @cached_property
    def request(self) -> TrainingRequest:
        return self.workspace.documents.require(TrainingRequest, self.id)

    @contextmanager
    def joined_as(self, host: int) -> Iterator[None]:
        """Take part as this host. Raise LeaseBusyError if another machine does or did."""
        with self.workspace.lease(f"rendezvous/{self.id}/{host}", wait=False):
            if self.has_joined(host):
                raise LeaseBusyError(f"Another machine has been host {host}.")
            self._post(f"host/{host}", Message())
            yield

    def has_joined(self, host: int) -> bool:
        return self.workspace.documents.has(Message, f"{self.id}/host/{host}")

    def is_present(self, host: int) -> bool:
        return self.workspace.is_leased(f"rendezvous/{self.id}/{host}")

    def exchange_addresses(self, rank: int, host: str, port: int) -> list[tuple[str, int]]:
        """Post this worker's address, and wait for everyone's."""
        self._post(f"address/{rank:06}", Message(address=f"{host}:{port}"))
        while len(posted := self._read("address/")) < self.request.hosts * self.request.workers:
            time.sleep(POLL_SECONDS)
        return [(name, int(number)) for name, number in (str(message.address).split(":") for message in posted)]

    def report_failure(self, rank: int, error: FreshrankError) -> None:
        self._post(f"failure/{rank:06}", Message(failure=Failure.of(error)))

    def error(self, symptom: str) -> FreshrankError:
        """Return the error of the first worker that has reported one, or else one that states the symptom."""
        reported = (message.failure.error for message in self._read("failure/") if message.failure)
        retry = "goes on from the last checkpoint" if self.request.stage == "train" else "scores the holdout anew"
        return next(reported, FreshrankError(f"{symptom} A retry {retry}."))

    def _post(self, name: str, message: Message) -> None:
        self.workspace.documents.put(f"{self.id}/{name}", message)

    def _read(self, prefix: str) -> list[Message]:
        return list(self.workspace.documents.all(Message, f"{self.id}/{prefix}").values())

    def _close(self) -> None:
        with self.workspace.transaction():
            self.workspace.documents.delete(TrainingRequest, self.id)
            self.workspace.documents.delete_all(Message, f"{self.id}/")


def run_on_workers(stage: WorkerStage, context: Context, run: Run, lease_token: str) -> None:
    """Do a stage's work on the workers, and return once its result is published."""
    if context.engine == "spark":
        _in_barrier_tasks(stage, context.settings, run, lease_token)
    elif context.engine or context.settings.train_hosts == 1:
        _lead(stage, run, context.settings, lease_token, _name_for_pods(context))
    else:
        raise InputError(
            f"FRESHRANK_TRAIN_HOSTS is {context.settings.train_hosts}, and nothing starts the other hosts. Run the "
            "stage from Airflow, in pods or on a Spark cluster, or set it to 1."
        )


def follow_first_pod(context: Context, host: int) -> None:
    """Be one of a Job's other pods. The first runs the stage, and may find that it needs no others."""
    attempt, journal = context.attempt, Journal(context.workspace)
    assert attempt
    rendezvous = Rendezvous(context.workspace, _name_for_pods(context) or "")
    _follow(rendezvous, host, context.settings, lambda: journal.reread(attempt).seconds is not None)


def _name_for_pods(context: Context) -> str | None:
    return digest(context.attempt.id) if context.engine and context.attempt else None


def _follow(rendezvous: Rendezvous, host: int, settings: Settings, is_over: Callable[[], bool]) -> None:
    while not rendezvous.is_open:
        if is_over():
            return
        time.sleep(POLL_SECONDS)
    with rendezvous.joined_as(host), _launched(rendezvous, host, settings) as workers:
        log.info("Joined %s of %s, as host %s.", rendezvous.request.run, rendezvous.workspace.name, host)
        while rendezvous.is_present(0):
            if death := _death(workers):
                raise rendezvous.error(death)
            time.sleep(POLL_SECONDS)


def _in_barrier_tasks(stage: WorkerStage, settings: Settings, run: Run, lease_token: str) -> None:
    """If Spark loses an executor, it starts all tasks again, and they go on from the last checkpoint."""
    from freshrank_jobs.spark import session

    spark, hosts = session(f"freshrank {run.workspace.name} {stage}"), settings.train_hosts
    task = partial(_barrier_task, stage, settings, run.workspace.name, run.name, lease_token)
    try:
        failures = spark.sparkContext.parallelize(range(hosts), hosts).barrier().mapPartitions(task).collect()
    except Exception as error:
        cause = error_summary(getattr(error, "java_exception", error))
        raise FreshrankError(f"Spark could not run {hosts} {stage} tasks at once: {cause}") from error
    finally:
        spark.stop()  # This frees the GPUs while the model is exported.
    if failures:
        raise failures[0].error


def _barrier_task(
    stage: WorkerStage, settings: Settings, pipeline: str, run_name: str, lease_token: str, _: object
) -> Iterator[Failure]:
    from pyspark import BarrierTaskContext

    logging.basicConfig(format="%(message)s", level=logging.INFO)
    task = BarrierTaskContext.get()
    host, name = task.partitionId(), task.allGather(uuid.uuid4().hex)[0]
    settings = settings.model_copy(update={"train_address": task.getTaskInfos()[host].address.partition(":")[0]})
    if gpus := task.resources().get("gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus.addresses)
    workspace = open_workspace(settings, pipeline)
    run, give_up = Run(workspace, run_name), time.monotonic() + SECONDS_TO_OPEN
    try:
        if host:
            _follow(Rendezvous(workspace, name), host, settings, lambda: time.monotonic() > give_up)
        else:
            _lead(stage, run, settings, lease_token, name)
    except FreshrankError as error:
        yield Failure.of(error)


def _lead(stage: WorkerStage, run: Run, settings: Settings, lease_token: str, name: str | None) -> None:
    """Do a stage's work as host 0, and return once its result is published. An engine names the rendezvous."""
    if stage == "evaluate":
        settings = settings.model_copy(update={"train_workers": _fitting_in_memory(run, settings.train_workers)})
    if settings.train_hosts > 1:
        log.info("Waiting for %s more hosts.", settings.train_hosts - 1)
    give_up = time.monotonic() + SECONDS_TO_JOIN
    with (
        Rendezvous.open(stage, run, settings, lease_token, name) as rendezvous,
        _launched(rendezvous, 0, settings) as workers,
    ):
        while True:
            problem = _death(workers) or _absence(rendezvous, time.monotonic() > give_up)
            if run.checkpoint.exists() if stage == "train" else run.has(Evaluation):
                return
            if problem:
                raise rendezvous.error(problem)
            time.sleep(POLL_SECONDS)


@contextmanager
def _launched(rendezvous: Rendezvous, host: int, settings: Settings) -> Iterator[Workers]:
    workers, count = Workers(), rendezvous.request.workers
    # URLs with passwords go in the environment, because other users can read a command line.
    url = settings.database_url.get_secret_value() if settings.database_url else ""
    urls = {"FRESHRANK_DATABASE_URL": url, "FRESHRANK_MLFLOW_URI": settings.mlflow_store}
    environment = os.environ | urls | {PARENT: str(os.getpid())}
    try:
        for rank in range(host * count, (host + 1) * count):
            command = [
                sys.executable,
                "-P",
                "-m",
                f"{__package__}.worker",
                rendezvous.workspace.name,
                rendezvous.id,
                str(rank),
                settings.model_dump_json(include=PASSED_ON),
            ]
            workers[rank] = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL)
        yield workers
    finally:
        for process in workers.values():
            process.kill()
        for process in workers.values():
            process.wait()


def _death(workers: Workers) -> str | None:
    codes = {rank: code for rank, process in workers.items() if (code := process.poll()) is not None}
    if not codes:
        return None
    rank = min(codes, key=codes.__getitem__)
    how = f"was killed by signal {-codes[rank]}" if codes[rank] < 0 else f"exited with {codes[rank]}"
    return f"Training worker {rank} {how}."


def _absence(rendezvous: Rendezvous, overdue: bool) -> str | None:
    for host in range(1, rendezvous.request.hosts):
        if not rendezvous.has_joined(host):
            if overdue:
                return f"Only {host} of {rendezvous.request.hosts} hosts came. The cluster may lack room."
        elif not rendezvous.is_present(host):
            return f"Host {host} left the others. Its own output says why."
    return None


def _fitting_in_memory(run: Run, workers: int) -> int:
    """Each worker holds the whole table, which takes 4 bytes an entry and about 40 a key for looking it up."""
    width = run.plan.spec.model.vector_width + len(run.plan.spec.labels)
    table_bytes = (run.require(Training).keys + 1) * (4 * width + 40)
    return max(min(workers, int(psutil.virtual_memory().available) // 2 // table_bytes), 1)
