import pytest
from sqlalchemy import create_engine, text

from freshrank.settings import Settings
from freshrank_jobs.release.folder import model_server
from tests.builders import shop_rows
from tests.cluster.servers import MYSQL
from tests.jobs.pipeline import Pipeline

pytestmark = pytest.mark.cluster


def test_mlflow_keeps_the_status_and_metrics_of_runs_in_mysql(mysql, tmp_path):
    settings = Settings(home=tmp_path, mlflow_uri=MYSQL)
    with model_server(settings) as url:
        pipeline = Pipeline(settings.model_copy(update={"serving_url": url}))
        runs = [pipeline.run(0), pipeline.run(1, rows=shop_rows(4000, 1), gate={"min_auc": 0.99})]
        assert (pipeline.live(), pipeline.outcomes()) == (1, ["promoted", "refused"])
    query = (
        "SELECT name, status, value FROM runs JOIN latest_metrics USING (run_uuid) WHERE `key` = 'auc' ORDER BY name"
    )
    with create_engine(MYSQL).connect() as database:
        assert database.execute(text(query)).all() == [(run.day, "FINISHED", pytest.approx(run.auc)) for run in runs]
