# The image that you have built from the Dockerfile, such as REGISTRY/freshrank:0.2.0.
image: ""
imagePullSecrets: []

# A Secret whose keys become variables of every stage, the watchdog and the migration. It needs FRESHRANK_DATABASE_URL,
# and usually has FRESHRANK_ALERTS and the blob store's credentials.
secret: freshrank

# More variables for the same pods. These three are required, and any other setting may join them.
settings:
  FRESHRANK_BULK_STORAGE: ""
  FRESHRANK_MLFLOW_URI: ""
  FRESHRANK_AIRFLOW_URL: ""

airflow:
  # Who may start and watch the Jobs: the accounts of Airflow's workers and triggerer, and of its scheduler if that
  # runs tasks. Each is a subject of a RoleBinding, such as {kind: ServiceAccount, namespace: airflow, name: airflow-worker}.
  subjects: []

# Each stage gets `default`, with its own entry laid over that: maps are merged, and lists are joined. A limit must not be
# below the request that a stage has here. A refresh runs in the pods of `extract` and `deploy`, and an override or a
# command in that of `deploy`. The watchdog and the migration get `default`, but for its image and resources.
stages:
  default:
    image: ""  # if it is not the one above
    resources:
      requests: {cpu: "1", memory: 2Gi}
    nodeSelector: {}
    tolerations: []
    serviceAccountName: ""  # by default the chart's, which has no rights
    secrets: []  # more Secrets, whose keys become variables
    labels: {}
    annotations: {}
    volumes: []
    volumeMounts: []
  wait:
    resources:
      requests: {cpu: 50m, memory: 256Mi}
  extract:
    resources:
      requests: {cpu: "2", memory: 6Gi}
  check: {}
  monitor: {}
  plan: {}
  train:
    # A pod needs as many GPUs as FRESHRANK_TRAIN_WORKERS says in Airflow. To train without, set the limit to null.
    resources:
      requests: {cpu: "4", memory: 16Gi}
      limits: {nvidia.com/gpu: 1}
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  evaluate: {}
  gate: {}
  register: {}
  deploy: {}
  housekeeping:
    resources:
      requests: {cpu: 100m, memory: 512Mi}
  # An experiment gets what `train` has, with this laid over it.
  experiment: {}

spark:
  # With none, all of Spark runs in the pod of `extract`. Otherwise that pod is the driver, and starts so many others.
  executors: 0
  # For spark-defaults.conf.
  conf:
    spark.driver.memory: 3g

serving:
  image: tensorflow/serving:2.21.0
  replicas: 2  # null leaves the number to an autoscaler
  resources:
    requests: {cpu: "1", memory: 4Gi}
  nodeSelector: {}
  tolerations: []
  # Who may call the servers by gRPC, which also lets them replace the servers' config. With nobody, that port is shut.
  # Each is a peer of a NetworkPolicy, such as {namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: feed}}}.
  grpcFrom: []
  # The folder of models, which every server and the pods that release must mount at once.
  volume:
    existingClaim: ""
    storageClassName: null
    size: 50Gi

watchdog:
  enabled: true  # It cannot work where Airflow's health route needs a login.
  # Airflow's address from inside the cluster, if it is not FRESHRANK_AIRFLOW_URL.
  probe: ""
