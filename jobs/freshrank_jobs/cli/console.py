"""The consoles for results and for progress. Markup is off, so that users' text prints as it is."""

from rich.console import Console

results = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
progress = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)
