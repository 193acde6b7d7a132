"""freshrank's operators and plugin for Airflow. Importing them loads neither TensorFlow nor Spark."""
