"""Runs the stages after extraction in this process, and watches what the servers answer."""

import threading
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count

import mlflow

from freshrank.clients.registry import Registry
from freshrank.clients.serving import STABLE_ROUTE, UNLABELLED_ROUTE, ServingClient
from freshrank.errors import FreshrankError, RefusedError
from freshrank.lifecycle.versions import version_served_as
from freshrank.periods import shifted
from freshrank.state.journal import history
from freshrank.state.releases import ReleaseLog
from freshrank.state.workspace import open_workspace
from freshrank_jobs.context import Context
from freshrank_jobs.stages.runner import run_stage
from tests.builders import DAY, STAGES, make_spec, publish_day, shop_rows

ROW = {"user": ["1"], "item": ["2"], "tags": [""], "price": [3.0]}
_numbers = count()


class Pipeline:
    def __init__(self, settings):
        self.settings, self.name = settings, f"shop{next(_numbers)}"
        self.spec, self.workspace = make_spec(name=self.name), open_workspace(settings, self.name)

    def prepare(self, offset, rows=None, stages=STAGES[1:-1], **sections):
        """By default, every stage but the last."""
        context = Context(self.settings, make_spec(name=self.name, **sections), shifted(DAY, offset))
        source = publish_day(self.workspace, context.spec, context.day, rows or shop_rows(4000, offset))
        for stage in stages:
            source = run_stage(stage, replace(context, source=source))
        return replace(context, source=source)

    def run(self, offset, **options):
        context = self.prepare(offset, **options)
        with suppress(RefusedError):
            run_stage("deploy", context)
        return next(summary for summary in history(self.workspace) if summary.run == context.source)

    def servers(self):
        return ServingClient.each(self.settings.serving_url, self.name)

    def live(self):
        """The version on which the release log, the alias and every server, with or without the label, must agree."""
        served = {server.answering(route) for server in self.servers() for route in (STABLE_ROUTE, UNLABELLED_ROUTE)}
        served = {number and version_served_as(number) for number in served}
        recorded = ReleaseLog(self.workspace).live
        (version,) = served | {recorded and recorded.version, Registry(self.settings, self.name).champion()}
        return version

    def outcomes(self):
        """As MLflow's tags have them, oldest first."""
        return [version.tags["outcome"] for version in self.registered()]

    def registered(self):
        Registry(self.settings, self.name)  # It points MLflow's client at the right store.
        versions = mlflow.MlflowClient().search_model_versions(f"name = '{self.name}'")
        return sorted(versions, key=lambda version: int(version.version))

    def on_disk(self):
        return sorted(path.name for path in (self.settings.serving_folder / "models" / self.name).iterdir())

    @contextmanager
    def traffic(self):
        """Yields the set of versions that requests reach on the first server, with the errors if any fail."""
        reached, done, server = set(), threading.Event(), self.servers()[0]

        def ask():
            while not done.wait(0.1):
                for route in (STABLE_ROUTE, UNLABELLED_ROUTE):
                    try:
                        server.predict(ROW, ["click"], route)
                        reached.add(version_served_as(server.answering(route)))
                    except FreshrankError as error:
                        reached.add(str(error))

        thread = threading.Thread(target=ask)
        thread.start()
        try:
            yield reached
        finally:
            done.set()
            thread.join()
