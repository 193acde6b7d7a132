import os

import psutil
import pytest
from pyarrow import fs

from tests.cluster.servers import CLIENT_ENVIRONMENT, HDFS, MLFLOW, S3, TOOLS, Servers


@pytest.fixture(scope="session")
def servers(tmp_path_factory):
    if not TOOLS.exists() or [name for name, card in psutil.net_if_stats().items() if card.isup] != ["lo"]:
        pytest.skip("these run through `make test-cluster`")
    os.environ.update(CLIENT_ENVIRONMENT)
    servers = Servers(tmp_path_factory.mktemp("servers"))
    yield servers
    servers.stop()


@pytest.fixture(scope="session")
def hdfs(servers):
    servers.start_hdfs()
    return HDFS


@pytest.fixture(scope="session")
def s3(servers):
    servers.start_s3()
    fs.S3FileSystem(endpoint_override=os.environ["AWS_ENDPOINT_URL"], allow_bucket_creation=True).create_dir("logs")
    return S3


@pytest.fixture(params=["hdfs", "s3"])
def store(request, tmp_path):
    """A new folder's URL on each."""
    return f"{request.getfixturevalue(request.param)}/{tmp_path.name}"


@pytest.fixture(scope="session")
def spark_conf(servers):
    return servers.start_spark()


@pytest.fixture(scope="session")
def postgres(servers):
    servers.start_postgres("airflow", "mlflow", "state")
    return "postgresql://tests@127.0.0.1/state"


@pytest.fixture(scope="session")
def mysql(servers):
    servers.start_mysql()
    return "mysql://root@127.0.0.1/state"


@pytest.fixture(scope="session")
def mlflow_server(servers, postgres):
    servers.start_mlflow()
    return MLFLOW
