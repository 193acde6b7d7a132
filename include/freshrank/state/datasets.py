"""Which input files have been extracted already."""

from freshrank.lifecycle.datasets import DatasetVersion
from freshrank.logs.input_files import InputFiles
from freshrank.periods import Period
from freshrank.spec import Spec
from freshrank.state.quarantine import Quarantine
from freshrank.state.workspace import Workspace
from freshrank.storage.documents import Document, digest


class Receipt(Document):
    """These files, read with these settings, gave this revision. It spares a run from reading old days again."""

    KIND = "receipt"

    revision: str


def find_input_files(workspace: Workspace, spec: Spec, day: Period) -> InputFiles:
    return InputFiles.find(spec, day, Quarantine(workspace).excluded_in_any_revision())


def is_extracted(workspace: Workspace, input_files: InputFiles) -> bool:
    dataset = workspace.documents.get(DatasetVersion, input_files.dataset_name)
    return dataset is not None and all(workspace.revision(*entry).exists() for entry in dataset.revisions.items())


def record_receipt(workspace: Workspace, input_files: InputFiles, day: Period, revision: str) -> None:
    workspace.documents.put(_receipt_name(input_files, day), Receipt(revision=revision))


def reusable_revisions(workspace: Workspace, input_files: InputFiles) -> dict[Period, str]:
    """Find the earlier days whose records can be used as they are, with the joined values that they had then."""
    earlier = [day for day in input_files.logs if day != input_files.day]
    receipts = {day: workspace.documents.get(Receipt, _receipt_name(input_files, day)) for day in earlier}
    revisions = {day: receipt.revision for day, receipt in receipts.items() if receipt}
    return {day: revision for day, revision in revisions.items() if workspace.revision(day, revision).exists()}


def _receipt_name(input_files: InputFiles, day: Period) -> str:
    return f"{day}/{digest(input_files.settings, input_files.fingerprint(day))}"
