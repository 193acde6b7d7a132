"""A dataset version names the days that a run reads, each at one revision. Extraction publishes it."""

from datetime import datetime

from freshrank.logs.input_files import history_days
from freshrank.periods import Period
from freshrank.spec import Spec
from freshrank.storage.documents import Document


class DatasetVersion(Document):
    KIND = "dataset"
    BY_PERIOD = ("revisions", "sizes", "beyond_history")

    day: Period
    settings: str  # what `extraction_settings` gave
    revisions: dict[Period, str]
    sizes: dict[Period, float]  # bytes of logs, for each of `revisions`
    beyond_history: list[Period] = []
    unread: list[Period] = []  # days within the history that were not read, because a person has excluded them
    found_crosses: list[list[str]] = []  # what `wide_crosses: auto` stands for in these records
    bytes_read: int = 0  # of the logs, by the job that made this dataset
    table_versions: dict[str, str] = {}  # of the Delta and Iceberg tables that were read
    undated: dict[str, int] = {}  # by reason, the rows of a log without {day} that cannot be put in any day
    notes: list[str] = []  # sentences on what may be wrong with the rows of `day`, such as joins that miss
    snapshot: str | None = None  # the blob with the counters and sequences as of the cutoff
    snapshot_cutoff: datetime | None = None  # the end of `day`, unless that was still under way
    joined_tables: str | None = None  # the blob with what an export carries of the joined tables

    def until(self, spec: Spec, day: Period) -> "DatasetVersion":
        """Return the dataset that a run for an earlier day would have had."""
        days = history_days(spec, day, dict.fromkeys(self.unread, 0.0) | self.sizes)
        read = [other for other in days if other in self.revisions]
        return DatasetVersion(
            day=day,
            settings=self.settings,
            found_crosses=self.found_crosses,
            table_versions=self.table_versions,
            revisions={other: self.revisions[other] for other in read},
            sizes={other: self.sizes[other] for other in read},
            beyond_history=sorted(
                other for other in (*self.beyond_history, *self.revisions, *self.unread) if other < days[0]
            ),
            unread=[other for other in self.unread if other in days],
        )
