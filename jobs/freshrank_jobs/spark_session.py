"""Opens the Spark session that spark-submit or Spark's own settings describe."""

import os

import pyspark
from pyspark.sql import SparkSession

from freshrank.clients.spark import refuse_connect, require_version


def session(name: str) -> SparkSession:
    require_version(pyspark.__version__)
    refuse_connect("SPARK_REMOTE" in os.environ or os.environ.get("SPARK_API_MODE") == "connect")
    spark = SparkSession.builder.appName(name).getOrCreate()
    refuse_connect(not isinstance(spark, pyspark.sql.session.SparkSession))
    require_version(spark.version)
    return spark
