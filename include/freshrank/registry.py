"""A pipeline's versions in MLflow: the record of what was promoted, and the source of what is deployed."""

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from freshrank.errors import FreshrankError, gist
from freshrank.periods import Period
from freshrank.settings import Settings
from freshrank.startup import hiding

CHAMPION, REPORT = "champion", "report.html"
OFFLINE = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}


@dataclass(frozen=True)
class Version:
    number: int
    day: Period
    run: str
    outcome: str  # passed (and not yet released), promoted, refused, archived or rolled_back
    mlflow_run: str


class Registry:
    """Any trouble with MLflow raises: an unreachable registry must never look like an empty one."""

    def __init__(self, settings: Settings, name: str) -> None:
        os.environ.update(OFFLINE)
        os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
        os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "ERROR")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "3")
        with hiding("pyspark"):
            import mlflow

        self._name = name
        embedded = settings.home / "mlflow"
        embedded.mkdir(parents=True, exist_ok=True)
        self._uri = settings.mlflow_store
        self._artifacts = None if self._uri.startswith("http") else (embedded / "artifacts" / name).as_uri()
        # The first client creates the database's tables, which two must not do at once.
        with self._talking(), FileLock(embedded / "setup.lock"):
            mlflow.set_tracking_uri(self._uri)
            mlflow.set_registry_uri(self._uri)
            self._client = mlflow.MlflowClient()

    def versions(self) -> list[Version]:
        """Those that freshrank registered, oldest first."""
        found: list[Any] = []
        token = None
        with self._talking():
            while True:
                page = self._client.search_model_versions(f"name = '{self._name}'", page_token=token)
                found += page
                if not (token := page.token):
                    break
        ours = (
            Version(int(v.version), v.tags["day"], v.tags["run"], v.tags["outcome"], v.run_id)
            for v in found
            if {"day", "run", "outcome"} <= v.tags.keys()
        )
        return sorted(ours, key=lambda version: version.number)

    def champion(self) -> int | None:
        with self._talking():
            found = self._client.search_registered_models(f"name = '{self._name}'")
            number = found and self._client.get_registered_model(self._name).aliases.get(CHAMPION)
        return int(number) if number else None

    def register(
        self,
        export: Path,
        probe: Path,
        tags: Mapping[str, str],
        params: Mapping[str, str],
        metrics: Mapping[str, float],
    ) -> int:
        """Register the run named in `tags`, unless it is registered already. Returns its version."""
        if known := [version for version in self.versions() if version.run == tags["run"]]:
            return known[0].number
        from mlflow.entities import Metric, Param

        client = self._client
        with self._talking():
            experiment = self._experiment()
            run = self._tagged_run(experiment, tags)
            run_id, now = run.info.run_id, run.info.start_time
            model = client.create_logged_model(experiment, name=self._name, source_run_id=run_id).model_id
            client.log_model_artifacts(model, str(export))
            client.log_model_artifact(model, str(probe))
            client.finalize_logged_model(model, "READY")
            # A NaN metric can make MLflow drop the rest, and the verdict already says what was not a number.
            finite = [Metric(k, v, now, 0, model_id=model) for k, v in metrics.items() if math.isfinite(v)]
            client.log_batch(run_id, metrics=finite, params=[Param(k, v[:6000]) for k, v in params.items()])
            client.set_terminated(run_id)
            if not client.search_registered_models(f"name = '{self._name}'"):
                client.create_registered_model(self._name)
            version = client.create_model_version(
                self._name, f"models:/{model}", run_id, dict(tags), description=tags["day"], model_id=model
            )
        return int(version.version)

    def page_of(self, version: int) -> str:
        """Where MLflow's UI shows the version's run, after the `#`."""
        with self._talking():
            run_id = self._client.get_model_version(self._name, str(version)).run_id
            return f"/experiments/{self._experiment()}/runs/{run_id}"

    def add_to_run(self, version: int, metrics: Mapping[str, float], report: str, files: Path) -> None:
        """The report, the metrics that its run lacks, and the folder `files` if there is one and the run lacks that."""
        from mlflow.entities import Metric

        client = self._client
        with self._talking():
            run = client.get_run(client.get_model_version(self._name, str(version)).run_id)
            run_id, now = run.info.run_id, run.info.start_time
            client.log_batch(run_id, [Metric(k, v, now, 0) for k, v in metrics.items() if k not in run.data.metrics])
            if files.is_dir() and not client.list_artifacts(run_id, files.name):
                client.log_artifacts(run_id, str(files), files.name)
            client.log_text(run_id, report, REPORT)

    def log_stopped_run(self, tags: Mapping[str, str], report: str) -> None:
        """A run that ended before it had a model."""
        with self._talking():
            run_id = self._tagged_run(self._experiment(), tags).info.run_id
            self._client.log_text(run_id, report, REPORT)
            self._client.set_terminated(run_id, "FAILED")

    def log_backtest(
        self, title: str, params: Mapping[str, str], series: Mapping[str, Sequence[float]], files: Path
    ) -> None:
        """A run that makes no version. Each series is a metric, with a step for each value."""
        from mlflow.entities import Metric, Param

        with self._talking():
            run = self._client.create_run(self._experiment(), run_name=title).info
            metrics = [
                Metric(name, value, run.start_time, step)
                for name, values in series.items()
                for step, value in enumerate(values)
                if math.isfinite(value)
            ]
            self._client.log_batch(run.run_id, metrics=metrics, params=[Param(k, v[:6000]) for k, v in params.items()])
            self._client.log_artifacts(run.run_id, str(files))
            self._client.set_terminated(run.run_id)

    def download(self, version: int, folder: Path) -> None:
        from mlflow.artifacts import download_artifacts

        with self._talking():
            source = self._client.get_model_version_download_uri(self._name, str(version))
            download_artifacts(f"{source.rstrip('/')}/", dst_path=str(folder))

    def record_outcome(self, version: Version, outcome: str, reason: str) -> None:
        with self._talking():
            for key, value in (("reason", reason), ("outcome", outcome)):
                self._client.set_tag(version.mlflow_run, key, value)
                self._client.set_model_version_tag(self._name, str(version.number), key, value)

    def make_champion(self, version: int | None) -> None:
        with self._talking():
            if version is None:
                self._client.delete_registered_model_alias(self._name, CHAMPION)
            else:
                self._client.set_registered_model_alias(self._name, CHAMPION, str(version))

    def _tagged_run(self, experiment: str, tags: Mapping[str, str]) -> Any:
        earlier = self._client.search_runs([experiment], f"tags.run = '{tags['run']}'")
        return earlier[0] if earlier else self._client.create_run(experiment, tags=dict(tags), run_name=tags["day"])

    def _experiment(self) -> str:
        found = self._client.get_experiment_by_name(self._name)
        return str(found.experiment_id if found else self._client.create_experiment(self._name, self._artifacts))

    @contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            message = f"MLflow at {self._uri} failed: {gist(error)}. Check FRESHRANK_MLFLOW_URI and the server."
            raise FreshrankError(re.sub(r"(?<=://)[^/@\s]*@", "", message)) from None
