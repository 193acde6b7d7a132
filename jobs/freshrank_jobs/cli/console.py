"""The consoles for results and for progress. Markup is off, so that users' text prints as it is."""

import json

from rich.console import Console
from rich.table import Table

from freshrank.storage.documents import Value

results = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
progress = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)


def table_of_figures(subject: str, *headings: str) -> Table:
    table = Table(subject, box=None, pad_edge=False)
    table.columns[0].overflow = "fold"
    for heading in headings:
        table.add_column(heading, justify="right", no_wrap=True)
    return table


def print_json(value: Value, **more: object) -> None:
    """What is not a number becomes null, since JSON has no NaN."""
    print(json.dumps(more | json.loads(value.model_dump_json(), parse_constant=lambda _: None)))
