# One image for Airflow, MLflow and Spark, so that Spark's executors have the package that the driver has.
FROM apache/airflow:3.3.2-python3.11

USER root
RUN apt-get update \
    && apt-get install --yes --no-install-recommends openjdk-17-jre-headless procps \
    && rm -rf /var/lib/apt/lists/* \
    && install -d -o airflow -g root -m 775 /data /serving /mlflow

USER airflow
ARG EXTRA_PACKAGES=""
COPY --chown=airflow:root . /opt/freshrank
RUN pip install --no-cache-dir --constraint /opt/freshrank/requirements.txt /opt/freshrank asyncpg psycopg2-binary $EXTRA_PACKAGES
