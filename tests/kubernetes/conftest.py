import os

import pytest
from pyarrow import fs

from tests.cluster.servers import CLIENT_ENVIRONMENT, Servers
from tests.kubernetes.cluster import Cluster
from tests.kubernetes.deployment import Deployment, documented


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    """The chart is installed, and Airflow has its database, its plugin and the spec, but no pool yet."""
    if "ON_A_TEST_NODE" not in os.environ:
        pytest.skip("these run through `make test-kubernetes`")
    os.environ.update(CLIENT_ENVIRONMENT)
    servers = Servers(tmp_path_factory.mktemp("servers"), bind="0.0.0.0")
    servers.start_postgres("airflow", "mlflow", "state")
    servers.start_s3()
    servers.start_mlflow()
    (cluster := Cluster(servers)).start()
    fs.S3FileSystem(endpoint_override=os.environ["AWS_ENDPOINT_URL"], allow_bucket_creation=True).create_dir("logs")
    deployment = Deployment(cluster)
    deployment.prepare_cluster()
    deployment.install_chart()
    deployment.write_logs_and_spec()
    deployment.in_airflow("airflow", "db", "migrate")
    return deployment


@pytest.fixture(scope="session")
def deployed(installed):
    """Airflow is running too."""
    installed.in_airflow(*documented("airflow pools set"))
    installed.start_airflow()
    return installed
