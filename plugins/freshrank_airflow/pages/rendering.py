"""Fills in the pages' templates. Everything is escaped, and a page may load nothing from elsewhere."""

from datetime import UTC, datetime
from urllib.parse import quote

from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from freshrank.operations.quality_plots import STYLE
from freshrank.operations.schedule import span
from freshrank.stages.declarations import STAGES

POLICY = (
    "default-src 'none'; style-src 'self' 'unsafe-inline'; script-src 'self'; connect-src 'self'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'self'"
)


def _when(moment: datetime) -> Markup:
    return Markup(f'<time datetime="{moment.isoformat()}">{moment.astimezone(UTC):%Y-%m-%d %H:%M} UTC</time>')


def _relative(moment: datetime) -> str:
    seconds = (datetime.now(UTC) - moment).total_seconds()
    length = span(abs(seconds)) if abs(seconds) >= 120 else "a minute" if abs(seconds) >= 60 else "under a minute"
    return f"{length} ago" if seconds >= 0 else f"in {length}"


_templates = Environment(loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined)
_templates.filters |= {"span": span, "when": _when, "relative": _relative, "quote": lambda text: quote(text, safe="")}
_templates.globals |= {"plot_style": STYLE, "stages": STAGES}


def page(template: str, status: int = 200, **values: object) -> HTMLResponse:
    headers = {"Content-Security-Policy": POLICY, "Cache-Control": "no-store"}
    return HTMLResponse(_templates.get_template(template).render(values), status, headers)
