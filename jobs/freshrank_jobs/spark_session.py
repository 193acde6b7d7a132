"""Starts the Spark that spark-submit or Spark's own settings describe."""

import os
from typing import TYPE_CHECKING

from freshrank.clients.spark import refuse_connect, require_version

if TYPE_CHECKING:
    from pyspark import SparkContext
    from pyspark.sql import SparkSession

# Workers keep the memory that they free. Getting it back from the system for each array takes a seventh of their time.
_ALLOCATORS = {
    "MALLOC_MMAP_THRESHOLD_": str(1 << 28),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 29),
    "ARROW_DEFAULT_MEMORY_POOL": "system",
}


def spark_context(name: str) -> "SparkContext":
    """A job without SQL needs no session, which takes another second to open."""
    import pyspark

    require_version(pyspark.__version__)
    refuse_connect("SPARK_REMOTE" in os.environ or os.environ.get("SPARK_API_MODE") == "connect")
    context = pyspark.SparkContext.getOrCreate(pyspark.SparkConf().setAppName(name))
    require_version(context.version)
    context.environment.update(_ALLOCATORS | context.environment)
    return context


def session(name: str) -> "SparkSession":
    from pyspark.sql import SparkSession

    spark_context(name)
    return SparkSession.builder.getOrCreate()
