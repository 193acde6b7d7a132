"""Local Spark forks its Python workers from this process, so they need not import these modules again."""

import gc
import importlib

from freshrank.startup import start_lean

if __name__ == "__main__":
    start_lean()
    for module in ("pandas", "pyspark.worker", "freshrank_jobs.extract.scan", "freshrank_jobs.extract.spark_sql"):
        importlib.import_module(module)
    gc.freeze()  # A worker collects its garbage after each task.
    importlib.import_module("pyspark.daemon").manager()
