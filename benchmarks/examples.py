"""The usual record format: one `tf.train.Example` a sample, built in Python."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from farmhash import Fingerprint64

from freshrank.features.keys import salt
from freshrank_jobs.simulate.reference import NUMERIC, VALUES

_SALTS = {name: salt(name) for name in VALUES}


@cache
def _message() -> Any:
    from tensorflow.core.example.example_pb2 import Example

    return Example


def example(row: Mapping[str, Any]) -> bytes:
    """Serialise a row as an Example, with the same 64-bit keys as a packed record."""
    message = _message()()
    features = message.features.feature
    for name, column_salt in _SALTS.items():
        key = (Fingerprint64(str(row[name])) + (1 << 63)) % (1 << 64) - (1 << 63)
        features[name].int64_list.value.append(key ^ column_salt)
    for name in NUMERIC:
        features[name].float_list.value.append(row[name])
    features["clicked"].int64_list.value.append(int(row["clicked"]))
    return bytes(message.SerializeToString())
