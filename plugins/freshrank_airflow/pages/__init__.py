"""The pages that freshrank adds to Airflow's UI."""
