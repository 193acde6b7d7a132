"""Specs in the database, for the processes that do not see Airflow's DAG bundle: pods, the pages and the watchdog."""

from freshrank.errors import InputError
from freshrank.spec import Spec
from freshrank.spec.loading import as_yaml
from freshrank.state.workspace import Workspace
from freshrank.storage.documents import Document, digest


class SpecText(Document):
    """A spec with its paths filled in. It is named by its digest, so an edit does not reach work that has begun."""

    KIND = "spec_text"

    yaml: str


class Catalog(Document):
    """The specs that Airflow last found, by their files, and what is wrong with the others."""

    KIND = "catalog"

    specs: dict[str, Spec]
    problems: list[str]


def store_spec(workspace: Workspace, spec: Spec) -> str:
    workspace.documents.put(name := digest(text := as_yaml(spec)), SpecText(yaml=text))
    return name


def stored_spec(workspace: Workspace, name: str) -> str:
    if (stored := workspace.documents.get(SpecText, name)) is None:
        raise InputError(
            f"Airflow's state database is not the one at {workspace.database.address}, which this process uses. "
            "Give both the same FRESHRANK_DATABASE_URL."
        )
    return stored.yaml
