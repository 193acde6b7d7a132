"""A pipeline's versions in MLflow, which numbers them, keeps a copy of each model, and mirrors their outcomes."""

import logging
import math
import os
import re
import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock

from freshrank.errors import DamagedError, FreshrankError, error_summary
from freshrank.links import REPORT
from freshrank.settings import Settings
from freshrank.storage.files import scratch

log = logging.getLogger("freshrank")
CHAMPION, LIVE_QUALITY = "champion", "live quality"
LIVE_TAG, LIVE_METRIC = "live", "Is live"
SPEC_FILE = "spec.yaml"
OFFLINE = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
# MLflow refuses tags of over 5,000 characters in some of its stores, and MySQL counts bytes.
LONGEST_TAG = 1200
# With these codes MLflow has answered, and refuses the request: because a person has deleted the run, say.
_REFUSALS = {"INVALID_PARAMETER_VALUE", "INVALID_STATE", "RESOURCE_DOES_NOT_EXIST"}
_LOCATIONS = {
    "experiments": "artifact_location",
    "runs": "artifact_uri",
    "logged_models": "artifact_location",
    "model_versions": "storage_location",
}


def configure_mlflow() -> None:
    """Set what MLflow reads when it is imported."""
    os.environ.update(OFFLINE)
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "3")


class Registry:
    """A client for one pipeline. Every failure raises, so that an unreachable registry never looks empty."""

    def __init__(self, settings: Settings, name: str) -> None:
        configure_mlflow()
        import mlflow

        self._name = name
        embedded = settings.home / "mlflow"
        embedded.mkdir(parents=True, exist_ok=True)
        self._uri = settings.mlflow_store
        self._artifacts = None if self._uri.startswith("http") else (embedded / "artifacts" / name).as_uri()
        # The first client creates the database's tables, which two must not do at once.
        with self._translate_errors(), FileLock(embedded / "setup.lock"):
            if not settings.mlflow_uri:
                follow_move(embedded)
            mlflow.set_tracking_uri(self._uri)
            mlflow.set_registry_uri(self._uri)
            self._client = mlflow.MlflowClient()

    def aliases(self) -> dict[str, int]:
        with self._translate_errors():
            aliases = self._client.get_registered_model(self._name).aliases if self.has_versions() else {}
        return {alias: int(number) for alias, number in aliases.items()}

    def champion(self) -> int | None:
        return self.aliases().get(CHAMPION)

    def has_versions(self) -> bool:
        with self._translate_errors():
            return bool(self._client.search_registered_models(f"name = '{self._name}'"))

    def tag_of(self, version: int, key: Literal["run", "outcome"]) -> str | None:
        """Return one of the version's tags, or None if the registry does not have the version."""
        with self._translate_errors(), self._tolerating_refusal():
            return str(self._version(version).tags.get(key, ""))
        return None

    def register(
        self,
        export: Path,
        write_beside: Callable[[Path, dict[str, str]], None],
        tags: Mapping[str, str],
        params: Mapping[str, str],
        metrics: Mapping[str, float],
        curves: Mapping[str, Sequence[tuple[int, float]]],
    ) -> int:
        """Register the run named in `tags`, unless it is registered already, and return its version.

        `write_beside` fills a new folder with the model's other files, given the ids of its run and its model.
        """
        with self._translate_errors():
            if known := self._client.search_model_versions(f"name = '{self._name}' AND tags.run = '{tags['run']}'"):
                return min(int(version.version) for version in known)
        from mlflow.entities import Metric, Param

        client = self._client
        with self._translate_errors():
            experiment = self._experiment()
            run = self._tagged_run(experiment, tags)
            run_id, now = run.info.run_id, run.info.start_time
            model = client.create_logged_model(experiment, name=self._name, source_run_id=run_id).model_id
            client.log_model_artifacts(model, str(export))
            with scratch() as folder:
                write_beside(folder / "model", {"run_id": run_id, "model_id": model})
                client.log_model_artifacts(model, str(folder / "model"))
                client.log_artifact(run_id, str(folder / "model" / SPEC_FILE))
            client.finalize_logged_model(model, "READY")
            # A NaN metric can make MLflow drop the rest, and the verdict already says what was not a number.
            finite = [Metric(k, v, now, 0, model_id=model) for k, v in metrics.items() if math.isfinite(v)]
            finite += [Metric(name, value, now, step) for name, points in curves.items() for step, value in points]
            finite.append(Metric(LIVE_METRIC, 0, now, 0))
            client.log_batch(run_id, metrics=finite, params=[Param(k, v[:6000]) for k, v in params.items()])
            client.set_terminated(run_id)
            if not self.has_versions():
                client.create_registered_model(self._name)
            labels, description = _short(tags) | {LIVE_TAG: "no"}, f"{tags['day']}. {tags['reason']}"[:LONGEST_TAG]
            version = client.create_model_version(
                self._name, f"models:/{model}", run_id, labels, description=description, model_id=model
            )
        return int(version.version)

    def page_of(self, version: int) -> str:
        """Return the address of the version's run in MLflow's UI, after the `#`."""
        with self._translate_errors():
            return self.page_of_run(self._version(version).run_id)

    def page_of_run(self, run_id: str) -> str:
        with self._translate_errors():
            return f"/experiments/{self._experiment()}/runs/{run_id}"

    def add_to_run(self, version: int, metrics: Mapping[str, float], report: str, files: Path) -> None:
        """Log the report to the version's run, with those of the metrics and of the folder `files` that it lacks."""
        from mlflow.entities import Metric

        client = self._client
        with self._translate_errors():
            run = client.get_run(self._version(version).run_id)
            run_id, now = run.info.run_id, run.info.start_time
            client.log_batch(run_id, [Metric(k, v, now, 0) for k, v in metrics.items() if k not in run.data.metrics])
            if files.is_dir() and not client.list_artifacts(run_id, files.name):
                client.log_artifacts(run_id, str(files), files.name)
            client.log_text(run_id, report, REPORT)

    def log_stopped_run(self, tags: Mapping[str, str], report: str) -> None:
        """Log a run that ended before it had a model."""
        with self._translate_errors():
            run_id = self._tagged_run(self._experiment(), tags).info.run_id
            self._client.log_text(run_id, report, REPORT)
            self._client.set_terminated(run_id, "FAILED")

    def log_live_quality(self, version: int, metrics: Mapping[str, float], step: int, moment: datetime) -> None:
        """Add a period to the version's run, and to the one run that spans all versions. A repeat adds nothing."""
        from mlflow.entities import Metric

        points = [Metric(name, value, round(1000 * moment.timestamp()), step) for name, value in metrics.items()]
        with self._translate_errors():
            with self._tolerating_refusal():
                experiment = self._experiment(".live")  # Each run of the pipeline's own experiment is one training.
                run_id = self._tagged_run(experiment, {"run": LIVE_QUALITY, "day": LIVE_QUALITY}).info.run_id
                self._client.log_batch(run_id, points)
                self._client.set_terminated(run_id)
            with self._tolerating_refusal():
                self._client.log_batch(self._version(version).run_id, points)

    def log_backtest(
        self,
        title: str,
        params: Mapping[str, str],
        series: Mapping[str, Sequence[float]],
        files: Path | None = None,
        parent: str | None = None,
    ) -> str:
        """Log a run that makes no version, and return its id. Each series is a metric, with a step for each value."""
        from mlflow.entities import Metric, Param

        with self._translate_errors():
            tags = {"mlflow.parentRunId": parent} if parent else {}
            run = self._client.create_run(self._experiment(), tags=tags, run_name=title[:250]).info
            metrics = [
                Metric(name, value, run.start_time, step)
                for name, values in series.items()
                for step, value in enumerate(values)
                if math.isfinite(value)
            ]
            self._client.log_batch(run.run_id, metrics=metrics, params=[Param(k, v[:6000]) for k, v in params.items()])
            if files:
                self._client.log_artifacts(run.run_id, str(files))
            self._client.set_terminated(run.run_id)
        return str(run.run_id)

    def download(self, version: int, folder: Path) -> None:
        from mlflow.artifacts import download_artifacts

        with self._translate_errors():
            source = self._client.get_model_version_download_uri(self._name, str(version))
            download_artifacts(f"{source.rstrip('/')}/", dst_path=str(folder))
        # MLflow reports no error when the files are missing.
        if not (folder / "saved_model.pb").exists():
            raise DamagedError(
                f"MLflow has no files for version {version} of {self._name} at {source}. Restore them from a backup. "
                "If they are on another machine, set FRESHRANK_MLFLOW_URI to an MLflow server instead of its database."
            )

    def remove_model(self, version: int) -> None:
        """Delete the version's files. The version itself stays, with its run, metrics and report."""
        from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

        with self._translate_errors(), self._tolerating_refusal():
            source = self._client.get_model_version_download_uri(self._name, str(version))
            get_artifact_repository(source).delete_artifacts()
            self._tag(version, "files", "removed by retention")

    def record_outcome(self, version: int, outcome: str, reason: str) -> None:
        """Tag the version and its run. These only mirror the state, so MLflow's refusing a tag is no error."""
        with self._translate_errors(), self._tolerating_refusal():
            run_id = self._version(version).run_id
            for key, value in _short({"reason": reason, "outcome": outcome}).items():
                with self._tolerating_refusal():
                    self._tag(version, key, value)
                with self._tolerating_refusal():
                    self._client.set_tag(run_id, key, value)

    def mark_live(self, version: int | None) -> None:
        """Say on each version whether it is live: by a tag, and by a metric, since Compare shows no tags or aliases."""
        client = self._client
        with self._translate_errors():
            marked = client.search_model_versions(f"name = '{self._name}' AND tags.{LIVE_TAG} = 'yes'")
            for number in {int(entry.version) for entry in marked} ^ ({version} if version else set()):
                with self._tolerating_refusal():
                    run_id = self._version(number).run_id
                    with self._tolerating_refusal():
                        step = len(client.get_metric_history(run_id, LIVE_METRIC))
                        client.log_metric(run_id, LIVE_METRIC, int(number == version), step=step)
                    self._tag(number, LIVE_TAG, "yes" if number == version else "no")

    def set_alias(self, alias: str, version: int | None) -> None:
        with self._translate_errors():
            if version is None:
                self._client.delete_registered_model_alias(self._name, alias)
            else:
                self._client.set_registered_model_alias(self._name, alias, str(version))

    def _version(self, number: int) -> Any:
        return self._client.get_model_version(self._name, str(number))

    def _tag(self, number: int, key: str, value: str) -> None:
        self._client.set_model_version_tag(self._name, str(number), key, value)

    def _tagged_run(self, experiment: str, tags: Mapping[str, str]) -> Any:
        earlier = self._client.search_runs([experiment], f"tags.run = '{tags['run']}'")
        return earlier[0] if earlier else self._client.create_run(experiment, tags=_short(tags), run_name=tags["day"])

    def _experiment(self, suffix: str = "") -> str:
        existing = self._client.get_experiment_by_name(name := self._name + suffix)
        if existing and existing.lifecycle_stage == "deleted":  # Its name stays taken, so no new one can be made.
            log.warning("The MLflow experiment %s had been deleted, and is restored.", name)
            self._client.restore_experiment(existing.experiment_id)
        return str(existing.experiment_id if existing else self._client.create_experiment(name, self._artifacts))

    @contextmanager
    def _tolerating_refusal(self) -> Iterator[None]:
        from mlflow.exceptions import MlflowException

        try:
            yield
        except MlflowException as error:
            if error.error_code not in _REFUSALS:
                raise
            log.warning("MLflow refused a request, which stops nothing: %s", error_summary(error))

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except FreshrankError:
            raise
        except Exception as error:
            cause = error_summary(error)
            message = f"MLflow at {self._uri} failed: {cause}. Check FRESHRANK_MLFLOW_URI and the server."
            raise FreshrankError(re.sub(r"(?<=://)[^/@\s]*@", "", message)) from None


def _short(tags: Mapping[str, str]) -> dict[str, str]:
    return {key: text if len(text) <= LONGEST_TAG else text[: LONGEST_TAG - 3] + "..." for key, text in tags.items()}


def follow_move(folder: Path) -> None:
    """Point the embedded MLflow's locations at `folder`. They are absolute URIs, and the home may have been moved."""
    if not (path := folder / "mlflow.db").exists():
        return
    here = (folder / "artifacts").as_uri()
    with closing(sqlite3.connect(path, timeout=60)) as database, database:
        tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}
        if not tables >= _LOCATIONS.keys():
            return
        experiments = database.execute("SELECT name, artifact_location FROM experiments").fetchall()
        roots = (uri.removesuffix(f"/{name}") for name, uri in experiments if uri.endswith(f"/mlflow/artifacts/{name}"))
        for old in {uri for uri in roots if uri.startswith("file:")} - {here}:
            for table, column in _LOCATIONS.items():
                database.execute(
                    f"UPDATE {table} SET {column} = :here || substr({column}, length(:old) + 1) "
                    f"WHERE substr({column}, 1, length(:old) + 1) = :old || '/'",
                    {"here": here, "old": old},
                )
