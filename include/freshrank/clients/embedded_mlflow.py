"""Keeps the embedded MLflow working when the home is moved. MLflow stores its artifacts' locations as absolute URIs."""

import sqlite3
from contextlib import closing
from pathlib import Path

_LOCATIONS = {
    "experiments": "artifact_location",
    "runs": "artifact_uri",
    "logged_models": "artifact_location",
    "model_versions": "storage_location",
}


def follow_move(folder: Path) -> None:
    """Point the locations in `folder`'s database at `folder`, if they were written when it had another path."""
    if not (path := folder / "mlflow.db").exists():
        return
    here = (folder / "artifacts").as_uri()
    with closing(sqlite3.connect(path, timeout=60)) as database, database:
        tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}
        if not tables >= _LOCATIONS.keys():
            return
        experiments = database.execute("SELECT name, artifact_location FROM experiments").fetchall()
        ours = (uri.removesuffix(f"/{name}") for name, uri in experiments if uri.endswith(f"/mlflow/artifacts/{name}"))
        for old in {uri for uri in ours if uri.startswith("file:")} - {here}:
            for table, column in _LOCATIONS.items():
                database.execute(
                    f"UPDATE {table} SET {column} = :here || substr({column}, length(:old) + 1) "
                    f"WHERE substr({column}, 1, length(:old) + 1) = :old || '/'",
                    {"here": here, "old": old},
                )
