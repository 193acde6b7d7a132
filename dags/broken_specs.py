"""Makes no DAG. It fails when a spec is broken, so that Airflow shows why among its import errors."""

from freshrank.errors import InputError
from freshrank.pipelines import find_pipelines
from freshrank.settings import load_settings

if problems := find_pipelines(load_settings())[1]:
    raise InputError("These specs have no DAG:\n" + "\n".join(problems))
