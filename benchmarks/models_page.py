"""Prints the seconds that the API server takes to make the Models page of the one pipeline in FRESHRANK_HOME."""

import statistics
import timeit

from airflow.api_fastapi.app import create_auth_manager
from airflow.api_fastapi.auth.managers.simple.user import SimpleAuthManagerUser

from freshrank.pipelines import known_pipelines
from freshrank.settings import load_settings
from freshrank_airflow.pages.overview import Overview


def main() -> None:
    create_auth_manager()
    from freshrank_airflow.pages.app import pipeline_page  # It asks for the auth manager as it is imported.

    user = SimpleAuthManagerUser(username="admin", role="admin")

    def make_page() -> None:
        (pipeline,), _ = known_pipelines(load_settings())
        pipeline_page(Overview(pipeline), user)

    print(statistics.median(timeit.repeat(make_page, "gc.enable()", number=1, repeat=9)))


if __name__ == "__main__":
    main()
