# docs/deployment.md says how to start this, and what has been tried.
name: freshrank

x-service: &service
  restart: unless-stopped
  logging: {driver: json-file, options: {max-size: 20m, max-file: "5"}}

x-freshrank: &freshrank
  <<: *service
  image: freshrank:0.2.0
  pull_policy: never
  volumes:
    - data:/data
    - serving:/serving
    - ${PIPELINES_FOLDER:-./pipelines}:/pipelines:ro
    - ${LOGS_FOLDER:-./logs}:/logs:ro

x-airflow-environment: &airflow-environment
  AIRFLOW__API__BASE_URL: http://localhost:8080
  AIRFLOW__API__SECRET_KEY: ${AIRFLOW_SECRET:?Run make .env}
  AIRFLOW__API_AUTH__JWT_SECRET: ${AIRFLOW_SECRET:?Run make .env}
  AIRFLOW__CORE__DAGS_FOLDER: /opt/freshrank/dags
  AIRFLOW__CORE__EXECUTION_API_SERVER_URL: http://api-server:8080/execution/
  AIRFLOW__CORE__EXECUTOR: LocalExecutor
  AIRFLOW__CORE__FERNET_KEY: ${FERNET_KEY:?Run make .env}
  AIRFLOW__CORE__LOAD_EXAMPLES: "false"
  AIRFLOW__CORE__PARALLELISM: "8"
  AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE: /data/passwords.json
  AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS: admin:admin
  AIRFLOW__DATABASE__SQL_ALCHEMY_CONN: postgresql+psycopg2://freshrank:${POSTGRES_PASSWORD:?Run make .env}@postgres:5432/airflow
  AIRFLOW__LOGGING__BASE_LOG_FOLDER: /data/airflow-logs
  # A task waits for an API server that is starting.
  AIRFLOW__WORKERS__EXECUTION_API_RETRIES: "60"
  AIRFLOW__WORKERS__EXECUTION_API_RETRY_WAIT_MAX: "2"
  AIRFLOW__WORKERS__EXECUTION_API_RETRY_WAIT_MIN: "2"
  AIRFLOW__WORKERS__EXECUTION_API_TIMEOUT: "30"
  AIRFLOW_CONN_FRESHRANK_SPARK: '{"conn_type": "spark", "host": "spark://spark-master", "port": 7077, "extra": {"deploy-mode": "client"}}'
  FRESHRANK_AIRFLOW_URL: http://localhost:8080
  FRESHRANK_ALERTS: ${FRESHRANK_ALERTS:-}
  FRESHRANK_BULK_STORAGE: hdfs://namenode:8020/freshrank
  FRESHRANK_HEARTBEAT_URL: ${FRESHRANK_HEARTBEAT_URL:-}
  FRESHRANK_HOME: /data
  FRESHRANK_MLFLOW_URI: http://mlflow:5000
  FRESHRANK_MLFLOW_URL: http://localhost:5000
  FRESHRANK_PIPELINES: /pipelines
  FRESHRANK_SERVING_FOLDER: /serving
  FRESHRANK_SERVING_MOUNT: /models
  FRESHRANK_SERVING_URL: http://serving:8501

x-airflow: &airflow
  <<: *freshrank
  environment: *airflow-environment
  depends_on:
    prepare: {condition: service_completed_successfully}
    datanode: {condition: service_healthy}

x-health: &health
  interval: 30s
  timeout: 20s
  retries: 5
  start_period: 90s

x-hadoop: &hadoop
  <<: *service
  image: apache/hadoop:3.5.0
  user: root # A new volume belongs to root.

x-hadoop-environment: &hadoop-environment
  CORE-SITE.XML_fs.defaultFS: hdfs://namenode:8020
  HDFS-SITE.XML_dfs.namenode.rpc-address: namenode:8020
  HDFS-SITE.XML_dfs.namenode.name.dir: /hdfs/name
  HDFS-SITE.XML_dfs.datanode.data.dir: /hdfs/data
  HDFS-SITE.XML_dfs.replication: "1"
  HDFS-SITE.XML_dfs.permissions.enabled: "false" # Without Kerberos, HDFS believes any user name anyway.

services:
  postgres:
    <<: *service
    image: postgres:17.6
    environment:
      POSTGRES_USER: freshrank
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Run make .env}
      POSTGRES_DB: airflow
    configs:
      - {source: mlflow-database, target: /docker-entrypoint-initdb.d/mlflow.sql}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck: {<<: *health, test: [CMD, pg_isready, --host=127.0.0.1, --username=freshrank, --dbname=airflow]}

  prepare:
    <<: *freshrank
    build: .
    restart: "no"
    command: [bash, /opt/freshrank/docker/prepare.sh]
    environment:
      <<: *airflow-environment
      ADMIN_PASSWORD: ${ADMIN_PASSWORD:?Run make .env}
    depends_on:
      postgres: {condition: service_healthy}

  api-server:
    <<: *airflow
    command: [api-server]
    ports: ["127.0.0.1:8080:8080"]
    healthcheck: {<<: *health, test: [CMD, curl, --fail, "http://localhost:8080/api/v2/version"]}

  # It also runs the tasks, and so Spark's driver and training.
  scheduler:
    <<: *airflow
    command: [scheduler, --skip-serve-logs]
    healthcheck: {<<: *health, test: [CMD, airflow, jobs, check, --local, --job-type=SchedulerJob]}

  dag-processor:
    <<: *airflow
    command: [dag-processor]
    healthcheck: {<<: *health, test: [CMD, airflow, jobs, check, --local, --job-type=DagProcessorJob]}

  triggerer:
    <<: *airflow
    command: [triggerer, --skip-serve-logs]
    healthcheck: {<<: *health, test: [CMD, airflow, jobs, check, --local, --job-type=TriggererJob]}

  watchdog:
    <<: *freshrank
    # It must start when nothing else does, so it depends on no service and skips Airflow's check of the database.
    environment: *airflow-environment
    entrypoint: [freshrank, watchdog, "--probe=http://api-server:8080", "--listen=0.0.0.0:9464"]
    ports: ["127.0.0.1:9464:9464"]
    healthcheck: {<<: *health, test: [CMD, curl, --fail, "http://localhost:9464/metrics"]}

  mlflow:
    <<: *freshrank
    entrypoint: [mlflow]
    command:
      - server
      - --host=0.0.0.0
      - --port=5000
      - --workers=2
      - --allowed-hosts=mlflow:5000,localhost:5000,127.0.0.1:5000
      - --artifacts-destination=/mlflow
    environment:
      MLFLOW_BACKEND_STORE_URI: postgresql+psycopg2://freshrank:${POSTGRES_PASSWORD:?Run make .env}@postgres:5432/mlflow
      MLFLOW_DISABLE_TELEMETRY: "true"
      MLFLOW_MODEL_CATALOG_URI: ""
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
    volumes: ["mlflow:/mlflow"]
    ports: ["127.0.0.1:5000:5000"]
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck: {<<: *health, test: [CMD, curl, --fail, "http://localhost:5000/health"]}

  spark-master:
    <<: *freshrank
    entrypoint: [spark-class]
    command: [org.apache.spark.deploy.master.Master, --host, spark-master, --port, "7077", --webui-port, "8081"]
    ports: ["127.0.0.1:8081:8081"]
    healthcheck: {<<: *health, test: [CMD, curl, --fail, "http://spark-master:8081/json/"]}

  spark-worker:
    <<: *freshrank
    entrypoint: [spark-class]
    command: [org.apache.spark.deploy.worker.Worker, --webui-port, "8082", --work-dir, /tmp/spark, "spark://spark-master:7077"]
    depends_on:
      spark-master: {condition: service_healthy}
    healthcheck: {<<: *health, test: [CMD, curl, --fail, "http://spark-worker:8082/json/"]}

  namenode:
    <<: *hadoop
    command: [hdfs, namenode]
    environment:
      <<: *hadoop-environment
      ENSURE_NAMENODE_DIR: /hdfs/name # Formatted if it is missing, so the volume is the folder above.
    volumes: ["namenode:/hdfs"]
    ports: ["127.0.0.1:9870:9870"]
    healthcheck: {<<: *health, test: [CMD, bash, -c, "< /dev/tcp/namenode/8020"]}

  datanode:
    <<: *hadoop
    command: [hdfs, datanode]
    environment: *hadoop-environment
    volumes: ["datanode:/hdfs"]
    depends_on:
      namenode: {condition: service_healthy}
    healthcheck: {<<: *health, test: [CMD, bash, -c, "< /dev/tcp/localhost/9866"]}

  serving:
    <<: *service
    image: tensorflow/serving:2.21.0
    user: "50000"
    command:
      - --model_config_file=/models/models.config
      - --model_config_file_poll_wait_seconds=1
      - --allow_version_labels_for_unavailable_models=true
      - --max_num_load_retries=0
      - --num_load_threads=2
      # Whoever reaches gRPC can replace the config. These follow the image's own flags, and so override its port.
      - --port=0
      - --grpc_socket_path=/tmp/grpc.sock
    volumes: ["serving:/models:ro,nocopy"] # Or the image's own folder would make the volume root's.
    ports: ["127.0.0.1:8501:8501"]
    depends_on:
      prepare: {condition: service_completed_successfully}
    healthcheck: {<<: *health, test: [CMD, bash, -c, "< /dev/tcp/localhost/8501"]}

configs:
  mlflow-database:
    content: CREATE DATABASE mlflow;

volumes:
  data:
  datanode:
  mlflow:
  namenode:
  postgres:
  serving:
