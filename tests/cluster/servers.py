"""The real servers. The network is the tests' own, so their ports can be the usual ones."""

import os
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pyspark

from freshrank.clients.registry import OFFLINE
from freshrank_jobs.local.services import Service
from tests.waiting import command_of, until

TOOLS = Path(__file__).parents[2] / ".cluster"
CONDA, JARS, SPARK = TOOLS / "conda/bin", TOOLS / "jars", Path(pyspark.__file__).parent
HDFS, WEBHDFS, S3, MASTER = (
    "hdfs://127.0.0.1:8020",
    "http://127.0.0.1:9870/webhdfs/v1",
    "s3://logs",
    "spark://127.0.0.1:7077",
)
MLFLOW, POSTGRES = "http://127.0.0.1:5000", "postgresql+psycopg2://tests@127.0.0.1"
MYSQL = "mysql+pymysql://root@127.0.0.1/mlflow"
QUICK_JAVA = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"]
# PostgreSQL refuses to be root, which everyone is in `tests/isolated`.
NOT_ROOT = ["unshare", "--map-user=1000", "--map-group=1000"]
AZURE_KEY = "dGVzdHMtb25seQ=="
CLIENT_ENVIRONMENT = {
    "HADOOP_USER_NAME": "root",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:8333",
    "AWS_ACCESS_KEY_ID": "tests",
    "AWS_SECRET_ACCESS_KEY": "tests-only",
    "AWS_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "STORAGE_EMULATOR_HOST": "http://127.0.0.1:4443",
    "AZURE_STORAGE_ENDPOINT": "http://127.0.0.1:10000",
    "AZURE_STORAGE_ACCOUNT_KEY": AZURE_KEY,
}
HDFS_SITE = {
    "fs.defaultFS": HDFS,
    "dfs.replication": 1,
    "dfs.heartbeat.interval": 1,
    "dfs.namenode.safemode.extension": 0,
    "dfs.namenode.http-address": "127.0.0.1:9870",
    "dfs.namenode.datanode.registration.ip-hostname-check": "false",
    "dfs.datanode.hostname": "127.0.0.1",
    "dfs.datanode.address": "127.0.0.1:9866",
    "dfs.datanode.ipc.address": "127.0.0.1:9867",
    "dfs.datanode.http.address": "127.0.0.1:9864",
}
SPARK_DEFAULTS = {
    "spark.driver.host": "127.0.0.1",
    "spark.driver.extraJavaOptions": " ".join(QUICK_JAVA),
    "spark.executor.extraJavaOptions": " ".join(QUICK_JAVA),
    "spark.sql.shuffle.partitions": 2,
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.log.level": "WARN",
}


def listening(port, host="127.0.0.1"):
    with suppress(OSError), socket.create_connection((host, port), 1):
        return True


def answers(method, url, **options):
    with suppress(httpx.HTTPError):
        return httpx.request(method, url, follow_redirects=True, trust_env=False, timeout=30, **options).is_success


class Servers:
    def __init__(self, folder, bind="127.0.0.1"):
        """S3, PostgreSQL and MLflow listen on `bind`."""
        self.folder, self.bind, self.running, self._commands = folder, bind, {}, {}

    def start(self, name, command=None, **variables):
        """Without a command, as it was started before."""
        command, variables = self._commands.setdefault(name, (command, variables))
        self.running[name] = Service.start(list(map(str, command)), os.environ | variables, self.folder / f"{name}.log")

    def kill(self, name):
        """Wait until it is gone, because PostgreSQL does not start while even a zombie has its old process id."""
        service = self.running.pop(name)
        left = service.family()
        while left:
            for process in left:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            left = [process for process in service.family() if command_of(process)]
        with suppress(ChildProcessError):
            os.waitpid(service.pid, 0)

    def stop(self):
        for name in list(self.running):
            self.kill(name)

    def wait(self, ready):
        def checked():
            for name, service in self.running.items():
                assert service.is_running, (self.folder / f"{name}.log").read_text()[-3000:]
            return ready()

        until(checked, pause=0.3)

    def run(self, *command):
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    def start_hdfs(self):
        folder = self.folder / "hdfs"
        folder.mkdir()
        entries = HDFS_SITE | {"hadoop.tmp.dir": folder}
        text = "".join(f"<property><name>{k}</name><value>{v}</value></property>" for k, v in entries.items())
        (folder / "core-site.xml").write_text(f"<configuration>{text}</configuration>")
        (folder / "hdfs-site.xml").write_text(f"<configuration>{text}</configuration>")
        java = ["java", *QUICK_JAVA, "-Xmx512m", "-cp", f"{folder}:{JARS}/hadoop-client-minicluster.jar:{SPARK}/jars/*"]
        self.run(*java, "org.apache.hadoop.hdfs.server.namenode.NameNode", "-format", "-force", "-nonInteractive")
        self.start("namenode", [*java, "org.apache.hadoop.hdfs.server.namenode.NameNode"])
        self.start("datanode", [*java, "org.apache.hadoop.hdfs.server.datanode.DataNode"])
        self.await_hdfs()

    def await_hdfs(self):
        self.wait(lambda: answers("PUT", f"{WEBHDFS}/probe?op=CREATE&overwrite=true&user.name=root", content=b"1"))

    def start_s3(self):
        (self.folder / "s3").mkdir()
        flags = [
            "-ip=127.0.0.1",
            f"-ip.bind={self.bind}",
            "-volume.port=8380",
            "-master.telemetry=false",
            "-volume.max=32",
        ]
        self.start(
            "s3", [CONDA / "weed", "server", "-s3", f"-dir={self.folder}/s3", "-master.volumeSizeLimitMB=256", *flags]
        )
        self.wait(lambda: listening(8333))

    def start_spark(self):
        """The workers have hosts of their own, or Spark would not try a slow task on the other."""
        (conf := self.folder / "spark").mkdir()
        (conf / "spark-defaults.conf").write_text("".join(f"{key} {value}\n" for key, value in SPARK_DEFAULTS.items()))
        launch = [SPARK / "bin/spark-class"]
        shared = {"SPARK_HOME": str(SPARK), "SPARK_DAEMON_JAVA_OPTS": " ".join(QUICK_JAVA)}
        master = ["org.apache.spark.deploy.master.Master", "--host", "127.0.0.1", "--webui-port", "8090"]
        self.start("master", [*launch, *master], SPARK_LOCAL_IP="127.0.0.1", **shared)
        self.wait(lambda: listening(7077))
        for number in (2, 3):
            flags = ["--cores", "1", "--memory", "2g", "--work-dir", conf / str(number), "--webui-port", 8090 + number]
            worker = [*launch, "org.apache.spark.deploy.worker.Worker", *flags, MASTER]
            self.start(f"worker{number}", worker, SPARK_LOCAL_IP=f"127.0.0.{number}", **shared)
        return conf

    def spark_state(self):
        return httpx.get("http://127.0.0.1:8090/json/", trust_env=False, timeout=60).json()

    def start_postgres(self, *databases):
        data = self.folder / "postgres"
        self.run(*NOT_ROOT, CONDA / "initdb", "--no-sync", "--username=tests", "--auth=trust", "--encoding=UTF8", data)
        (data / "pg_hba.conf").write_text("host all all all trust\n")
        self.start("postgres", [*NOT_ROOT, CONDA / "postgres", "-D", data, "-h", self.bind, "-k", "", "-F"])
        self.await_postgres()
        for name in databases:
            self.run(CONDA / "createdb", "-h", "127.0.0.1", "-U", "tests", name)

    def await_postgres(self):
        self.wait(lambda: subprocess.run([CONDA / "pg_isready", "-q", "-h", "127.0.0.1"]).returncode == 0)

    def start_mlflow(self):
        flags = [f"--host={self.bind}", "--workers=1", f"--artifacts-destination={self.folder}/artifacts"]
        command = [sys.executable, "-m", "mlflow", "server", f"--backend-store-uri={POSTGRES}/mlflow", *flags]
        self.start("mlflow", command, MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false", **OFFLINE)
        self.wait(lambda: answers("GET", f"{MLFLOW}/health"))

    def start_mysql(self):
        (self.folder / "mysql.sql").write_text("CREATE DATABASE mlflow;\nCREATE DATABASE state;\n")
        mysqld = [CONDA / "mysqld", "--no-defaults", "--user=root", f"--datadir={self.folder}/mysql"]
        mysqld += ["--innodb-flush-log-at-trx-commit=0", "--skip-log-bin", "--mysqlx=OFF"]
        self.run(*mysqld, "--initialize-insecure")
        flags = [
            "--bind-address=127.0.0.1",
            f"--socket={self.folder}/mysql.sock",
            f"--init-file={self.folder}/mysql.sql",
        ]
        self.start("mysql", [*mysqld, *flags])
        self.wait(lambda: "ready for connections" in (self.folder / "mysql.log").read_text())

    def start_clouds(self):
        """Emulators of Google Cloud Storage and Azure, each with a bucket called logs."""
        (self.folder / "gcs/logs").mkdir(parents=True)
        flags = ["-scheme=http", "-host=127.0.0.1", "-backend=memory", f"-data={self.folder}/gcs", "-log-level=error"]
        self.start(
            "gcs",
            [
                TOOLS / "clouds/fake-gcs-server",
                *flags,
                "-external-url=http://127.0.0.1:4443",
                "-public-host=127.0.0.1:4443",
            ],
        )
        flags = ["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck", "--blobHost=127.0.0.1"]
        self.start(
            "azure", [TOOLS / "clouds/node_modules/.bin/azurite-blob", *flags], AZURITE_ACCOUNTS=f"tests:{AZURE_KEY}"
        )
        self.wait(lambda: listening(4443) and listening(10000))
