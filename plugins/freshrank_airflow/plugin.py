"""Loaded by entry point. `.airflowignore` keeps Airflow from also running these files by their bare names."""

from airflow.plugins_manager import AirflowPlugin


class FreshrankPlugin(AirflowPlugin):
    name = "freshrank"
