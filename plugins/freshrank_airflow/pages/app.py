"""The pages' routes. A plugin's routes are public by default, so each that shows a pipeline checks its DAG."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import quote

from airflow.api_fastapi.app import get_auth_manager
from airflow.api_fastapi.core_api.security import GetUserDep, ReadableDagsFilterDep, requires_access_dag
from fastapi import Depends, FastAPI, Header, HTTPException, Request
from fastapi.responses import HTMLResponse
from fastapi.staticfiles import StaticFiles
from jinja2 import Environment, PackageLoader, StrictUndefined
from markdown_it import MarkdownIt
from markupsafe import Markup
from pydantic import AwareDatetime

from freshrank import links
from freshrank.errors import FreshrankError, InputError
from freshrank.operations.incidents import Incidents, IncidentStore
from freshrank.operations.plots import STYLE
from freshrank.operations.schedule import span
from freshrank.pipelines import SHARED, known_pipelines
from freshrank.settings import load_settings, shipped
from freshrank.stages import STAGES
from freshrank.state.workspace import open_workspace
from freshrank_airflow.pages import previews
from freshrank_airflow.pages.overview import MOST_LISTED, Overview
from freshrank_airflow.pages.progress import is_paused, may_trigger
from freshrank_airflow.pages.timeline import timeline

app = FastAPI(openapi_url=None)
app.state.auth_manager = get_auth_manager()  # Airflow's filters look for it on the app that is asked.
POLICY = (
    "default-src 'none'; style-src 'self' 'unsafe-inline'; script-src 'self'; connect-src 'self'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'self'"
)


app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))


def _overview(dag_id: str, _: Annotated[None, Depends(requires_access_dag(method="GET"))]) -> Overview:
    for pipeline in known_pipelines(load_settings())[0]:
        if links.dag_id(pipeline.spec.name) == dag_id:
            return Overview(pipeline)
    raise HTTPException(404, "No spec has that DAG.")


Readable = Annotated[Overview, Depends(_overview)]


@app.get("/")
def index(readable: ReadableDagsFilterDep) -> HTMLResponse:
    dags, (pipelines, broken) = readable.value or (), known_pipelines(settings := load_settings())
    shown = [Overview(pipeline) for pipeline in pipelines if links.dag_id(pipeline.spec.name) in dags]
    sees_all = links.HOUSEKEEPING in dags  # That DAG's tasks name every pipeline too.
    return page(
        "index.html",
        overviews=sorted(shown, key=lambda overview: (-overview.urgency, overview.name)),
        broken=broken if sees_all else [],
        shared=IncidentStore(open_workspace(settings, SHARED)).worth_showing() if sees_all else [],
    )


@app.get("/pipeline")
def pipeline_page(overview: Readable, user: GetUserDep, before: AwareDatetime | None = None) -> HTMLResponse:
    until = before or datetime.now(UTC)
    entries, older = overview.unless_damaged(lambda: timeline(overview.pipeline, until)) or ([], None)
    return page(
        "pipeline.html" if before is None else "older.html",
        overview=overview,
        entries=entries,
        older=older,
        plots=overview.unless_damaged(lambda: overview.plots) or [],
        excluded=overview.unless_damaged(lambda: overview.excluded) or [],
        resolved=overview.unless_damaged(lambda: overview.alerts.recently_resolved(MOST_LISTED)) or [],
        may_run=may_trigger(user, overview.dag_id),
        may_override=may_trigger(user, links.override_dag_id(overview.name)),
    )


@app.get("/preview")
def preview_page(
    overview: Readable,
    user: GetUserDep,
    action: Literal["rollback", "approve", "reject", "readmit", "learn"],
    version: int | None = None,
    day: str = "",
    to: str = "",
) -> HTMLResponse:
    try:
        if action == "learn":
            preview = previews.learn(overview, day, to)
        elif action == "readmit":
            preview = previews.readmit(overview, day)
        else:
            preview = getattr(previews, action)(overview, version)
        if (paused := is_paused(preview.dag)) is not False:
            remedy = "is paused, so its runs would only queue. Unpause it first." if paused else "is not in Airflow."
            raise InputError(f"The DAG {preview.dag} {remedy}")
    except InputError as error:
        return page("problem.html", 409, title="That cannot be done", problem=str(error), overview=overview)
    if not may_trigger(user, preview.dag):
        problem = f"This takes Airflow's permission to trigger the DAG {preview.dag}, which you do not have."
        return page("problem.html", 403, title="You may not do that", problem=problem, overview=overview)
    return page("preview.html", overview=overview, preview=preview)


@app.post("/acknowledge", status_code=204)
def acknowledge(
    overview: Readable, user: GetUserDep, incident: str, x_requested_with: Annotated[str | None, Header()] = None
) -> None:
    # A browser lets another site send the user's cookie, but not this header.
    if not (x_requested_with and may_trigger(user, overview.dag_id)):
        raise HTTPException(403, f"This takes Airflow's permission to trigger {overview.dag_id}, and its own page.")
    for seen in (other for other in overview.incidents if other.id == incident):
        Incidents.of(overview.pipeline.settings, overview.name).acknowledge(seen, user.get_name())


@app.get("/runbook")
def runbook() -> HTMLResponse:
    """Show the runbook without a login, because it says nothing of this installation and is needed in a hurry."""
    markdown = MarkdownIt("commonmark", {"html": False}).enable("table")
    tokens = markdown.parse((shipped("docs") / "runbook.md").read_text(encoding="utf-8"))
    for heading, text in zip(tokens, tokens[1:], strict=False):  # noqa: RUF007
        if heading.type == "heading_open":
            heading.attrSet("id", text.content.lower().replace(" ", "-"))
    return page("runbook.html", text=Markup(markdown.renderer.render(tokens, markdown.options, {})))


@app.exception_handler(FreshrankError)
def explain(_: Request, error: FreshrankError) -> HTMLResponse:
    return page("problem.html", 500, title="The state cannot be read", problem=str(error), overview=None)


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
