"""Stands in for Airflow's scheduler, around the DAG's own sensor, retries and callbacks, and for the team."""

import asyncio
import heapq
from collections import Counter
from datetime import UTC, datetime, timedelta
from itertools import count
from types import SimpleNamespace

from airflow.sdk.exceptions import AirflowException, AirflowFailException

from freshrank.clients.serving import STABLE_ROUTE, UNLABELLED_ROUTE, ServingClient
from freshrank.errors import FreshrankError
from freshrank.lifecycle.versions import version_served_as
from freshrank.operations.watchdog import watch
from freshrank.periods import end_of, shifted
from freshrank.pipelines import Pipeline
from freshrank.spec.loading import load_spec
from freshrank.stages import RETRAINING
from freshrank.state.runs import Versions
from freshrank.state.workspace import open_workspace
from freshrank_airflow.failures import page_failure
from freshrank_airflow.operators import attempt_stage
from freshrank_airflow.run_params import deadline_for
from freshrank_airflow.window import page_missed
from freshrank_jobs.context import Context
from freshrank_jobs.release.overrides import approve, roll_back
from freshrank_jobs.stages.housekeeping import keep_house
from freshrank_jobs.stages.runner import run_stage
from tests.builders import STAGES
from tests.dags.contexts import context
from tests.soak.worker import KilledError

HOUR = timedelta(hours=1)
BAD_LOGS = ("broken logs", "thin logs", "shuffled labels")
OUTAGES = ("full disk", "mlflow down", "database down")
FAULTS = ("late logs", "very late logs", *BAD_LOGS, "redelivery", "kill", *OUTAGES, "rollback", "spec change")


class Nights:
    """Each actor is a generator, which yields the simulated time at which it goes on."""

    def __init__(self, world, worker, pager, clock, random):
        self.world, self.worker, self.pager, self.clock, self.random = world, worker, pager, clock, random
        self._due, self._order = [], count()
        self.counts, self.runs, self.served, self.rollbacks, self.help = Counter(), {}, [], [], []
        self.surprises, self._read = [], 0

    @property
    def now(self):
        return datetime.now(UTC)

    @property
    def pipeline(self):
        return Pipeline(self.world.file, load_spec(self.world.file), self.world.settings)

    def live_through(self, day, fault):
        """Live from the end of this day of logs to the end of the next."""
        midnight = end_of(day, "UTC")
        self.clock.move_to(midnight)
        self.counts[fault] += 1
        for actor in (self._logs, self._run, self._window, self._watch, self._team):
            self._resume_at(midnight, actor(day, fault, midnight))
        while self._due and self._due[0][0] < midnight + 24 * HOUR:
            moment, _, actor = heapq.heappop(self._due)
            self.clock.move_to(max(moment, self.now))
            try:
                self._resume_at(next(actor, None), actor)
            except Exception as error:  # The other nights still have much to tell.
                self.surprises.append((day, actor.__name__, repr(error)))
            self._see_what_is_served()

    def _resume_at(self, moment, actor):
        if moment:
            heapq.heappush(self._due, (moment, next(self._order), actor))

    def _see_what_is_served(self):
        (server,) = ServingClient.each(self.world.settings.serving_url, "shop")
        for route in (STABLE_ROUTE, UNLABELLED_ROUTE):
            number = server.answering(route)
            self.served.append((self.now, number and version_served_as(number)))

    def _logs(self, day, fault, midnight):
        yield midnight + {"late logs": 3, "very late logs": 9}.get(fault, 0.5) * HOUR
        self.world.deliver(day, fault)
        if fault == "redelivery":
            # No day after the live model's has been learnt, and none over four days old is read again.
            live = Versions(self.pipeline.workspace).last_live(1)[0]
            self.world.deliver(max(min(shifted(day, -self.random.randint(1, 3)), live.day), shifted(day, -4)))

    def _run(self, day, fault, midnight):
        yield midnight + HOUR
        told = context(None, midnight + HOUR, "scheduled")
        told["dag_run"].run_id = f"scheduled__{day}"
        run = self.runs[day] = SimpleNamespace(fault=fault, state="running", ended=None, due=midnight + 6 * HOUR)
        struck, published = self.random.choice(STAGES), {}
        try:
            while not (yield from self._retried(lambda: self._dag().get_task("wait").poke(told))):
                yield self.now + HOUR / 4
            for stage in STAGES:
                if stage == struck and fault in OUTAGES:
                    self.world.set_outage(fault, True)
                    # The retries outlast a short one.
                    length = self.random.choice([timedelta(seconds=50), 8 * HOUR])
                    self._resume_at(self.now + length, self._end_outage(fault))
                kills = iter(
                    [self.random.randint(1, 4)] * self.random.choice([1, 1, 3]) * (stage == struck and fault == "kill")
                )
                work = lambda stage=stage, kills=kills: self._task(stage, told, published, next(kills, None))  # noqa: E731
                published[RETRAINING[stage].output] = yield from self._retried(work)
                yield self.now
            run.state = "success"
        except (AirflowException, AirflowFailException, FreshrankError) as error:
            run.state, run.error = "failed", str(error)
            for _ in ("the task's callback", "the DAG's"):
                page_failure(told | {"dag": self._dag(), "exception": error})
        run.ended = self.now

    def _dag(self):
        from freshrank_airflow.factories import retraining_dag

        return retraining_dag(self.pipeline)

    def _retried(self, work):
        task = self._dag().get_task("train")
        for left in range(task.retries, -1, -1):
            try:
                return work()
            except AirflowFailException:
                raise
            except (AirflowException, FreshrankError):
                if not left:
                    raise
            self.counts["retries"] += 1
            yield self.now + task.retry_delay

    def _task(self, name, told, published, fatal_write):
        pipeline, stage = self.pipeline, RETRAINING[name]
        inputs = {artifact: published.get(artifact, "") for artifact in stage.inputs}

        def work(attempt):
            due = deadline_for(pipeline, told).due
            own = Context(pipeline.settings, pipeline.spec, attempt.day, due=due, attempt=attempt).given(stage, inputs)
            try:
                self.worker.call(self.now, run_stage, name, own, killed_at_write=fatal_write)
            except KilledError:
                self.counts["SIGKILLs"] += 1
                raise ChildProcessError("it was killed by signal 9.") from None

        return attempt_stage(pipeline, name, told, next(iter(inputs.values())), work)

    def _end_outage(self, fault):
        self.world.set_outage(fault, False)
        yield

    def _window(self, day, fault, midnight):
        yield midnight + 6 * HOUR
        run = {"dag_run_id": f"scheduled__{day}", "run_type": "scheduled", "state": self.runs[day].state}
        run |= dict.fromkeys(("run_after", "queued_at"), (midnight + HOUR).isoformat())
        asyncio.run(page_missed({"dag_run": run, "deadline": {"deadline_time": self.now}}, "shop", "UTC", False))

    def _watch(self, day, fault, midnight):
        for hour in (0.1, 1.5, 4, 7, 12, 20):
            yield midnight + hour * HOUR
            watch(self.world.settings, [self.pipeline.spec], [], None, self.now)
        self.world.age_files()
        self.worker.call(self.now, keep_house, self.world.settings, self.pipeline.spec, self.now)

    def _team(self, day, fault, midnight):
        """Each afternoon, they do what the new alerts ask for and nothing else, apart from changes of their own."""
        yield midnight + 14 * HOUR
        settings, spec = self.world.settings, self.pipeline.spec
        alerts, self._read = self.pager.taken[self._read :], len(self.pager.taken)
        for alert in (each for each in alerts if each["type"] != "success"):
            if alert["title"].endswith(": held") and (held := Versions(open_workspace(settings, "shop")).held()):
                self.worker.call(self.now, approve, settings, spec, held.number, "the team", "the callers are ready")
                self.help.append((day, "approval"))
            for broken in (each for each in self.world.delivered if f"{each}/part.parquet" in alert["message"]):
                self.world.deliver(broken)
                self.help.append((day, "repair of a file"))
        if fault == "rollback":
            live = Versions(open_workspace(settings, "shop")).last_live(1)[0]
            self.worker.call(self.now, roll_back, settings, spec, None, "the team", "a drill", False, live.number)
            self.rollbacks.append((self.now, live.number))
        elif fault == "spec change":
            self.world.change_spec()
