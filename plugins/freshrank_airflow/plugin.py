"""Loaded by entry point. `.airflowignore` keeps Airflow from also running these files by their bare names."""

from functools import cached_property
from typing import Any

from airflow.configuration import conf
from airflow.plugins_manager import AirflowPlugin

from freshrank.links import PAGES
from freshrank_airflow.priority import DeadlineFirst
from freshrank_airflow.window import ScheduledTime


class _LazyApp:
    """Every Airflow process loads the plugin, and only the API server should pay for importing the pages."""

    @cached_property
    def _app(self) -> Any:
        from freshrank_airflow.pages.app import app

        return app

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        await self._app(scope, receive, send)


class FreshrankPlugin(AirflowPlugin):
    name = "freshrank"
    deadline_references = [ScheduledTime]
    priority_weight_strategies = [DeadlineFirst]
    fastapi_apps = [{"name": name, "app": _LazyApp(), "url_prefix": PAGES}]
    external_views = [
        {
            "name": "Models",
            "href": f"{conf.get('api', 'base_url', fallback='').rstrip('/')}{PAGES}/",
            "destination": "nav",
            "url_route": name,
        }
    ]
