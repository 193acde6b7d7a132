#!/usr/bin/env bash
# Runs before Airflow and the model server start. It is safe to run again.
set -euo pipefail

airflow db migrate
# A count that someone has raised stays.
airflow pools get gpu > /dev/null 2>&1 || airflow pools set gpu 1 "One slot for each GPU"

python - << 'PYTHON'
import json
import os
from pathlib import Path

from freshrank.settings import load_settings
from freshrank_jobs.release.folder import ServingFolder

passwords = Path(os.environ["AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE"])
passwords.touch(0o600)
passwords.write_text(json.dumps({"admin": os.environ["ADMIN_PASSWORD"]}))
ServingFolder(load_settings())  # Writes the empty config that TensorFlow Serving needs to start.
PYTHON
