"""`freshrank serve` runs the stand-in model server until it is interrupted."""

import logging

from freshrank.errors import PermanentError
from freshrank.settings import Settings
from freshrank_jobs.cli.console import progress
from freshrank_jobs.local.output import output_to
from freshrank_jobs.release.folder import ServingFolder
from freshrank_jobs.release.servers import LOOPBACK, advertised_listener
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
