"""Starts a local Spark session in this process, whose output goes to a log file."""

import logging
import os
import warnings
from typing import TYPE_CHECKING

from freshrank.clients.spark import ENVIRONMENT, conf, require_java
from freshrank.settings import Settings
from freshrank_jobs.local.output import output_to

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


def quiet_spark(settings: Settings, input_bytes: int) -> "SparkSession":
    from pyspark.logger import PySparkLogger
    from pyspark.sql import SparkSession

    require_java()
    os.environ.update(ENVIRONMENT)
    warnings.filterwarnings("ignore", module="pyspark")
    for name in ("SQLQueryContextLogger", "DataFrameQueryContextLogger"):
        PySparkLogger.getLogger(name).setLevel(logging.CRITICAL)
    with output_to(settings.log_file("spark")):
        return SparkSession.builder.master("local[*]").config(map=dict(conf(input_bytes))).getOrCreate()
