"""The pages' routes. A plugin's routes are public by default, so each that shows a pipeline checks its DAG."""

from pathlib import Path

from airflow.api_fastapi.app import get_auth_manager
from airflow.api_fastapi.core_api.security import ReadableDagsFilterDep, requires_access_dag
from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.responses import FileResponse, HTMLResponse, PlainTextResponse
from jinja2 import Environment, PackageLoader, StrictUndefined
from markdown_it import MarkdownIt
from markupsafe import Markup

from freshrank import links
from freshrank.errors import FreshrankError
from freshrank.operations.schedule import span
from freshrank.pipelines import known_pipelines
from freshrank.settings import load_settings, shipped
from freshrank_airflow.pages.overview import Overview

POLICY = "default-src 'none'; style-src 'unsafe-inline'; script-src 'self'; frame-ancestors 'self'"
app = FastAPI(openapi_url=None)
app.state.auth_manager = get_auth_manager()  # Airflow's filters look for it on the app that is asked.
_templates = Environment(loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined)
_templates.filters["span"] = span


@app.get("/")
def index(readable: ReadableDagsFilterDep) -> HTMLResponse:
    pipelines, _ = known_pipelines(load_settings())
    shown = [Overview(pipeline) for pipeline in pipelines if links.dag_id(pipeline.spec.name) in (readable.value or ())]
    return _page("index.html", overviews=shown)


@app.get("/pipeline", dependencies=[Depends(requires_access_dag(method="GET"))])
def pipeline_page(dag_id: str) -> HTMLResponse:
    for pipeline in known_pipelines(load_settings())[0]:
        if links.dag_id(pipeline.spec.name) == dag_id:
            return _page("pipeline.html", overview=Overview(pipeline))
    raise HTTPException(404, "No spec has that DAG.")


@app.get("/runbook")
def runbook() -> HTMLResponse:
    """Show the runbook without a login, because it says nothing of this installation and is needed in a hurry."""
    markdown = MarkdownIt("commonmark", {"html": False}).enable("table")
    tokens = markdown.parse((shipped("docs") / "runbook.md").read_text(encoding="utf-8"))
    for heading, text in zip(tokens, tokens[1:], strict=False):  # noqa: RUF007
        if heading.type == "heading_open":
            heading.attrSet("id", text.content.lower().replace(" ", "-"))
    return _page("runbook.html", text=Markup(markdown.renderer.render(tokens, markdown.options, {})))


@app.get("/links.js")
def script() -> FileResponse:
    return FileResponse(Path(__file__).with_name("links.js"))


@app.exception_handler(FreshrankError)
def explain(_: Request, error: FreshrankError) -> PlainTextResponse:
    return PlainTextResponse(str(error), 500)


def _page(template: str, **values: object) -> HTMLResponse:
    return HTMLResponse(_templates.get_template(template).render(values), headers={"Content-Security-Policy": POLICY})
