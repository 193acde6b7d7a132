"""Starts a local Spark in this process, whose output goes to a log file."""

import logging
import os
import warnings
from typing import TYPE_CHECKING

from freshrank.clients.spark import ENVIRONMENT, conf, require_java
from freshrank.settings import Settings
from freshrank_jobs.local.output import output_to
from freshrank_jobs.spark_session import session

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


def start_local_spark(settings: Settings, jvm_bytes: int) -> None:
    """`jvm_bytes` is how much of the logs may pass through the JVM."""
    from pyspark import SparkConf, SparkContext
    from pyspark.logger import PySparkLogger

    require_java()
    os.environ.update(ENVIRONMENT)
    warnings.filterwarnings("ignore", module="pyspark")
    for name in ("SQLQueryContextLogger", "DataFrameQueryContextLogger"):
        PySparkLogger.getLogger(name).setLevel(logging.CRITICAL)
    with output_to(settings.log_file("spark")):
        SparkContext.getOrCreate(
            SparkConf().setMaster("local[*]").setAppName("freshrank").setAll([*conf(jvm_bytes).items()])
        )


def quiet_spark(settings: Settings, input_bytes: int) -> "SparkSession":
    start_local_spark(settings, input_bytes)
    return session("freshrank")
