# Values for Airflow's official Helm chart. docs/deployment.md says how to make the image and the Secret.
defaultAirflowRepository: REGISTRY/airflow-freshrank
defaultAirflowTag: "3.3.2"
airflowVersion: "3.3.2"

env:
  - {name: FRESHRANK_PODS, value: ranking/freshrank}
  - {name: FRESHRANK_AIRFLOW_URL, value: "https://airflow.example.com"}
  - {name: FRESHRANK_MLFLOW_URL, value: "https://mlflow.example.com"}
  - {name: FRESHRANK_TRAIN_HOSTS, value: "1"}
  - {name: FRESHRANK_TRAIN_WORKERS, value: "1"}

# A Secret in Airflow's namespace, with the same FRESHRANK_DATABASE_URL and FRESHRANK_ALERTS as the pods have.
extraEnvFrom: |
  - secretRef: {name: freshrank}

triggerer:
  enabled: true
