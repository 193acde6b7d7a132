from tests.cluster.conftest import postgres, servers  # noqa: F401
