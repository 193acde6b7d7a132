#!/usr/bin/env bash
# Spark on Kubernetes starts an image with the argument `driver` or `executor`. All else is for Airflow's entry point.
set -euo pipefail

case "${1:-}" in
  driver)
    exec spark-submit --deploy-mode client --conf "spark.driver.bindAddress=$SPARK_DRIVER_BIND_ADDRESS" "${@:2}"
    ;;
  executor)
    options=()
    for ((number = 0; ; number++)); do
      name="SPARK_JAVA_OPT_$number"
      [ -v "$name" ] || break
      options+=("${!name}")
    done
    exec java "${options[@]}" "-Xmx$SPARK_EXECUTOR_MEMORY" \
      -cp "${SPARK_CONF_DIR:-}:${SPARK_CLASSPATH:-}:$(find_spark_home.py)/jars/*" \
      org.apache.spark.scheduler.cluster.k8s.KubernetesExecutorBackend \
      --app-id "$SPARK_APPLICATION_ID" --driver-url "$SPARK_DRIVER_URL" --resourceProfileId "$SPARK_RESOURCE_PROFILE_ID" \
      --executor-id "$SPARK_EXECUTOR_ID" --cores "$SPARK_EXECUTOR_CORES" \
      --hostname "$SPARK_EXECUTOR_POD_IP" --podName "$SPARK_EXECUTOR_POD_NAME"
    ;;
  *)
    exec /entrypoint "$@"
    ;;
esac
