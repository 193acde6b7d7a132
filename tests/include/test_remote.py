from unittest.mock import Mock

import pytest

from freshrank.errors import InputError
from freshrank.settings import load_settings
from freshrank.storage.location import Remote
from freshrank.storage.stores import Bucket


@pytest.mark.parametrize(
    ("url", "meant"),
    [
        ("hdfs://name-node:8020//logs/../a b/dt={day}/", "hdfs://name-node:8020/a b/dt={day}"),
        ("hdfs:///logs", "hdfs:///logs"),
        ("s3a://my.bucket", "s3://my.bucket/"),
    ],
)
def test_a_url_has_one_spelling(url, meant):
    assert str(Remote.parse(url)) == meant


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("BULK_STORAGE", "s3://key:hunter2@bucket/a", "no user or password"),
        ("BULK_STORAGE", "ftp://bucket/a", "s3://BUCKET/PATH"),
        ("BULK_STORAGE", "s3:///a", "s3://BUCKET/PATH"),
        ("DATABASE_URL", "oracle://ann:hunter2@host/db", "postgresql://USER:PASSWORD@HOST/NAME"),
        ("STORAGE", "hdfs://namenode/a", "put a URL in FRESHRANK_BULK_STORAGE"),
    ],
)
def test_a_setting_that_cannot_work_is_refused_without_repeating_it(monkeypatch, name, value, words):
    monkeypatch.setenv(f"FRESHRANK_{name}", value)
    with pytest.raises(InputError, match=f"FRESHRANK_{name}: .*{words}") as raised:
        load_settings()
    assert value not in str(raised.value)


@pytest.mark.parametrize(("found", "region"), [("eu-west-1", "eu-west-1"), (OSError("unreachable"), "us-east-2")])
def test_a_bucket_is_reached_in_its_own_region_and_aws_region_is_only_the_fallback(monkeypatch, found, region):
    client = Mock()
    monkeypatch.setattr("pyarrow.fs.resolve_s3_region", Mock(side_effect=[found]))
    monkeypatch.setattr("pyarrow.fs.S3FileSystem", client)
    monkeypatch.setenv("AWS_REGION", "us-east-2")
    for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.delenv(name, raising=False)
    Bucket("s3", "logs")
    client.assert_called_once_with(region=region, endpoint_override=None)
