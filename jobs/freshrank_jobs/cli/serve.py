"""`freshrank serve`."""

import logging

from freshrank.settings import Settings
from freshrank_jobs.cli.console import progress
from freshrank_jobs.local.chatter import output_to
from freshrank_jobs.local.model_server import LOOPBACK, advertised_listener
from freshrank_jobs.server.main import serve
from freshrank_jobs.serving_folder import ServingFolder


def serve_models(settings: Settings, port: int) -> None:
    config_file, log_file = ServingFolder(settings).config_file, settings.log_file("server")
    with advertised_listener(settings, port) as listener:
        url = f"http://{LOOPBACK}:{listener.getsockname()[1]}"
        progress.print(f"Serving at {url}/v1/models/NAME/labels/stable:predict until Ctrl-C. Log: {log_file}")
        logging.basicConfig(format="%(asctime)s %(message)s")
        with output_to(log_file):
            serve(config_file, listener)
