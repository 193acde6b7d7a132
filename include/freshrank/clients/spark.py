"""The settings with which Spark is started, on this machine and on a cluster, and the Sparks that are refused."""

import os
import shutil
import sys
from pathlib import Path

from freshrank.errors import PermanentError
from freshrank.spec.logs import Logs

ENVIRONMENT = {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable, "PYSPARK_DRIVER_PYTHON": sys.executable}
# On a cluster, executors run the Python at the driver's path, unless spark.pyspark.python names another.
CLUSTER_CONF = {"spark.pyspark.driver.python": sys.executable}
CLUSTER_ENVIRONMENT = {"PYSPARK_PYTHON": os.environ.get("PYSPARK_PYTHON", sys.executable)}
SMALL_JOB_BYTES = 32 << 20
OLDEST_VERSION = (4, 2)


def jvm_bytes(logs: Logs, input_bytes: int) -> int:
    """Estimate how much of the logs passes through the JVM. Without SQL, it only hands out tasks."""
    return input_bytes if logs.sql or logs.derive or logs.where or logs.time_format else 0


def conf(input_bytes: int) -> dict[str, str]:
    # A small job is over before the JVM's optimising compiler has paid for itself.
    java = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC" if input_bytes < SMALL_JOB_BYTES else "-XX:+UseParallelGC"
    # Left alone, the young generation grows for as long as the job runs, though nearly all in it is garbage.
    java += " -Xms384m -Xmn192m -XX:MetaspaceSize=256m"
    # Verifying Spark's own classes is a third of a small job. The flag is deprecated, so a later Java may lack it.
    java += " -XX:+IgnoreUnrecognizedVMOptions -XX:+UnlockDiagnosticVMOptions -XX:-BytecodeVerificationRemote"
    return {
        "spark.driver.host": "127.0.0.1",
        "spark.driver.memory": "3g",
        "spark.driver.extraJavaOptions": java,
        "spark.shuffle.compress": "false",  # No network is spared here, and it takes a twelfth of the job's time.
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.log.level": "WARN",
        "spark.python.daemon.module": "freshrank_jobs.extract.spark_daemon",
        "spark.python.sql.dataFrameDebugging.enabled": "false",
        "spark.sql.shuffle.partitions": str(os.cpu_count() or 2),
    }


def require_java() -> None:
    home = os.environ.get("JAVA_HOME")
    if not (shutil.which(Path(home, "bin", "java")) if home else shutil.which("java")):
        where = f"JAVA_HOME ({home}) has no bin/java" if home else "there is no `java` on the PATH"
        raise PermanentError(f"Spark needs Java 17 or later, and {where}. Install Java, or point JAVA_HOME at it.")


def require_version(version: str) -> None:
    if tuple(map(int, version.split(".")[:2])) < OLDEST_VERSION:
        raise PermanentError(
            f"Spark {version} is not supported: extraction needs Spark {'.'.join(map(str, OLDEST_VERSION))} or later. "
            "Use the spark-submit that comes with freshrank, which brings its own Spark to YARN and Kubernetes."
        )


def refuse_connect(is_connect: bool) -> None:
    if is_connect:
        raise PermanentError(
            "Spark Connect is not supported, because extraction needs the SparkContext. Name a master instead, "
            "such as k8s://, yarn or spark://, and unset SPARK_REMOTE and spark.api.mode."
        )
