"""Makes no DAG. It fails when a spec is broken, so that Airflow shows why among its import errors."""

from freshrank_airflow import check_specs

check_specs()
