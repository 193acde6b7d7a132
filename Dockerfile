# One image for the stages, Spark, Airflow and MLflow, so that all have the same package. For GPUs, build it with
# --build-arg 'EXTRA_PACKAGES=tensorflow[and-cuda]'.
# The base is the slim one, because the lock conflicts with the full one's providers.
FROM apache/airflow:slim-3.3.2-python3.11

USER root
RUN apt-get update \
    && apt-get install --yes --no-install-recommends openjdk-17-jre-headless procps \
    && rm -rf /var/lib/apt/lists/* \
    && install -d -o airflow -g root -m 775 /data /serving /mlflow

# GKE mounts NVIDIA's driver here.
ENV LD_LIBRARY_PATH="/usr/local/nvidia/lib64${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"

# This is the user airflow. Kubernetes can tell that a user is not root only by its number.
USER 50000
ARG EXTRA_PACKAGES=""
COPY --chown=airflow:root . /opt/freshrank
RUN pip install --no-cache-dir --constraint /opt/freshrank/requirements.txt \
    "/opt/freshrank[kubernetes,mysql,postgres]" asyncpg $EXTRA_PACKAGES
ENTRYPOINT ["/usr/bin/dumb-init", "--", "/opt/freshrank/docker/entrypoint.sh"]
