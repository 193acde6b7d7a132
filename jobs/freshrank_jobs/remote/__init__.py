"""Where work begins that Airflow has sent to another machine: a pod, or a Spark driver in cluster deploy mode."""
