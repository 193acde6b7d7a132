"""`freshrank serve` runs the embedded model server, and `freshrank up` the whole local stack."""

import logging
from collections.abc import Sequence
from pathlib import Path

from freshrank.clients.spark import require_java
from freshrank.errors import InputError, PermanentError
from freshrank.links import dag_id, mlflow_link
from freshrank.operations.alerts import targets
from freshrank.pipelines import find_pipelines, remember
from freshrank.settings import LOOPBACK, Settings
from freshrank.startup import output_to
from freshrank_jobs.cli.console import progress, results
from freshrank_jobs.local.airflow import USER, LocalAirflow
from freshrank_jobs.local.services import Ports
from freshrank_jobs.local.stack import up
from freshrank_jobs.release.folder import ServingFolder, advertised_listener
from freshrank_jobs.server.main import serve


def serve_models(settings: Settings, port: int, grpc_port: int) -> None:
    config_file, log_file = ServingFolder(settings).config_file, settings.log_file("server")
    with advertised_listener(settings, port) as listener:
        with output_to(log_file):
            from freshrank_jobs.server import grpc_api
            from freshrank_jobs.server.manager import Manager

            server = grpc_api.create_server()
            try:
                bound = server.add_insecure_port(f"{LOOPBACK}:{grpc_port}")
            except RuntimeError:
                raise PermanentError(f"Cannot listen on port {grpc_port}. Pick another with --grpc-port.") from None

        def start_grpc(manager: Manager) -> None:
            grpc_api.add_calls(server, manager)
            server.start()

        url = f"http://{LOOPBACK}:{listener.getsockname()[1]}/v1/models/NAME/labels/stable:predict"
        progress.print(f"Serving at {url} and by gRPC at {LOOPBACK}:{bound}, until Ctrl-C. Log: {log_file}")
        logging.basicConfig(format="%(asctime)s %(message)s")
        with output_to(log_file):
            try:
                serve(config_file, listener, start_grpc)
            finally:
                server.stop(grace=1).wait()


def start_stack(settings: Settings, spec_files: Sequence[Path], ports: Ports) -> None:
    if spec_files and settings.pipelines != settings.home / "pipelines":
        raise InputError("FRESHRANK_PIPELINES says which specs get a DAG. Put these there, or unset it.")
    require_java()
    for target in targets(settings):
        target.check()
    for file in spec_files:
        remember(settings, file)
    stack = up(settings, ports, progress.print)
    settings = stack.fill_in(settings)
    pipelines, problems = find_pipelines(settings.model_copy(update={"pipelines": stack.pipelines}))
    for problem in problems:
        progress.print(f"This spec gets no DAG. {problem}", style="yellow")
    serving = settings.serving_url or stack.url("serving")
    password = LocalAirflow(settings, stack.pipelines).password
    lines = {
        "Airflow": f"{settings.airflow_url}  (user {USER}, password {password})",
        "Models": f"{settings.airflow_url}/plugin/freshrank",
        "MLflow": mlflow_link(settings, "/models"),
        "Serving": f"{serving.partition(',')[0]}/v1/models/NAME/labels/stable:predict",
        "DAGs": ", ".join(dag_id(each.spec.name) for each in pipelines) or "none yet; add one with `freshrank up SPEC`",
    }
    for name, text in lines.items():
        results.print(f"{name:<9}{text}")
    results.print(
        "A new DAG is paused: unpause it in Airflow to have it run on its schedule. `freshrank down` stops all."
    )
    if not targets(settings):
        results.print("Nobody will be paged, because FRESHRANK_ALERTS is not set.")
