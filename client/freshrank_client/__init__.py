"""Ranks candidates with a freshrank model on TensorFlow Serving, over gRPC or REST."""

from freshrank_client.client import Client, Ranking
from freshrank_client.transport import RankError

__all__ = ["Client", "RankError", "Ranking"]
