import pytest

from freshrank.errors import InputError
from freshrank.remote import Remote
from freshrank.settings import load_settings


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
        ("BULK_STORAGE", "gs://bucket/a", "s3://BUCKET/PATH"),
        ("BULK_STORAGE", "s3:///a", "s3://BUCKET/PATH"),
        ("STORAGE", "hdfs://namenode/a", "put HDFS or S3 in FRESHRANK_BULK_STORAGE"),
    ],
)
def test_a_setting_that_cannot_work_is_refused_without_repeating_it(monkeypatch, name, value, words):
    monkeypatch.setenv(f"FRESHRANK_{name}", value)
    with pytest.raises(InputError, match=f"FRESHRANK_{name}: .*{words}") as raised:
        load_settings()
    assert value not in str(raised.value)
