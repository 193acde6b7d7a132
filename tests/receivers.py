"""A webhook on loopback."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Pager(ThreadingHTTPServer):
    """`refusals` is how many times it answers 500 to each message, before it takes it."""

    def __init__(self, refusals):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.refusals, self.offered, self.taken = refusals, [], []
        self.url = f"json://127.0.0.1:{self.server_port}/hook"

    def titles(self, pipeline=""):
        return [alert["title"] for alert in self.about(pipeline)]

    def about(self, pipeline):
        return [alert for alert in self.taken if f"{pipeline}, " in alert["title"]]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        alert = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        taken = self.server.offered.count(alert) >= self.server.refusals
        self.server.offered.append(alert)
        if taken:
            self.server.taken.append(alert)
        self.send_response(200 if taken else 500)
        self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def serving(server):
    with server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()
