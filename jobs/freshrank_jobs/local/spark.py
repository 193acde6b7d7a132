"""Spark on this machine."""

import logging
import os
import shutil
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from freshrank.errors import PermanentError
from freshrank.settings import Settings
from freshrank_jobs.local.chatter import output_to

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

ENVIRONMENT = {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable, "PYSPARK_DRIVER_PYTHON": sys.executable}
CONF = {
    "spark.driver.host": "127.0.0.1",
    "spark.driver.memory": "3g",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.log.level": "WARN",
    "spark.sql.shuffle.partitions": str(os.cpu_count() or 2),
}


def require_java() -> None:
    home = os.environ.get("JAVA_HOME")
    if not (shutil.which(Path(home, "bin", "java")) if home else shutil.which("java")):
        where = f"JAVA_HOME ({home}) has no bin/java" if home else "there is no `java` on the PATH"
        raise PermanentError(f"Spark needs Java 17 or later, and {where}. Install Java, or point JAVA_HOME at it.")


def quiet_spark(settings: Settings) -> "SparkSession":
    """A session in this process whose chatter goes to a log file."""
    require_java()
    os.environ.update(ENVIRONMENT)
    warnings.filterwarnings("ignore", module="pyspark")
    from pyspark.logger import PySparkLogger
    from pyspark.sql import SparkSession

    for name in ("SQLQueryContextLogger", "DataFrameQueryContextLogger"):
        PySparkLogger.getLogger(name).setLevel(logging.CRITICAL)
    with output_to(settings.log_file("spark")):
        return SparkSession.builder.master("local[*]").config(map=dict(CONF)).getOrCreate()
