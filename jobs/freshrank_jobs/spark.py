"""Starts Spark: the one that spark-submit or Spark's own settings describe, or else a local one."""

import logging
import os
import warnings
from typing import TYPE_CHECKING

from freshrank.clients.spark import ENVIRONMENT, conf, refuse_connect, require_java, require_version
from freshrank.settings import Settings
from freshrank.startup import ALLOCATOR, output_to

if TYPE_CHECKING:
    from pyspark import SparkContext
    from pyspark.sql import SparkSession


def spark_context(name: str) -> "SparkContext":
    """A job without SQL needs no session, which takes another second to open."""
    import pyspark

    require_version(pyspark.__version__)
    refuse_connect("SPARK_REMOTE" in os.environ or os.environ.get("SPARK_API_MODE") == "connect")
    context = pyspark.SparkContext.getOrCreate(pyspark.SparkConf().setAppName(name))
    require_version(context.version)
    context.environment.update(ALLOCATOR | {"ARROW_DEFAULT_MEMORY_POOL": "system"} | context.environment)
    return context


def session(name: str) -> "SparkSession":
    from pyspark.sql import SparkSession

    spark_context(name)
    return SparkSession.builder.getOrCreate()


def start_local_spark(settings: Settings, jvm_bytes: int) -> None:
    """Its output goes to a log file. `jvm_bytes` is how much of the logs may pass through the JVM."""
    from pyspark import SparkConf, SparkContext
    from pyspark.logger import PySparkLogger

    if SparkContext._active_spark_context:
        return
    require_java()
    os.environ.update(ENVIRONMENT)
    warnings.filterwarnings("ignore", module="pyspark")
    for name in ("SQLQueryContextLogger", "DataFrameQueryContextLogger"):
        PySparkLogger.getLogger(name).setLevel(logging.CRITICAL)
    with output_to(settings.log_file("spark")):
        SparkContext.getOrCreate(
            SparkConf().setMaster("local[*]").setAppName("freshrank").setAll([*conf(jvm_bytes).items()])
        )


def local_session(settings: Settings, input_bytes: int) -> "SparkSession":
    start_local_spark(settings, input_bytes)
    return session("freshrank")
