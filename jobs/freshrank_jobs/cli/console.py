"""The terminal. Markup is off, so that column names and reasons print as they are."""

from rich.console import Console

results = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
progress = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)
