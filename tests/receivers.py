"""A webhook on loopback, and a mock of PagerDuty."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Pager(ThreadingHTTPServer):
    """`refusals` is how many times it answers 500 to each message, before it takes it."""

    def __init__(self, refusals):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.refusals, self.offered, self.taken = refusals, [], []
        self.has_moved, self.unwanted, self.fetched = False, None, []
        self.url = f"json://127.0.0.1:{self.server_port}/hook"

    def titles(self, pipeline=""):
        return [alert["title"] for alert in self.about(pipeline)]

    def about(self, pipeline):
        return [alert for alert in self.taken if f"{pipeline}, " in alert["title"]]

    def answer(self, path, alert):
        if self.has_moved:
            return 301
        is_taken = self.offered.count(alert) >= self.refusals
        self.offered.append(alert)
        if self.unwanted and self.unwanted in alert["message"]:
            return 400
        self.taken += [alert] * is_taken
        return 200 if is_taken else 500


class PagerDuty(Pager):
    """It refuses what the documentation of the Events API v2 says that PagerDuty does. It also notes other paths."""

    def __init__(self):
        super().__init__(refusals=0)
        self.paths = []

    def answer(self, path, event):
        if path != "/":
            self.paths.append(path)
            return 202
        payload = event.get("payload", {})
        is_whole = payload.get("source") and payload.get("severity") in ("critical", "error", "warning", "info")
        fits = len(payload.get("summary", "").encode()) <= 1024 and len(event["dedup_key"]) <= 255
        if not (event["routing_key"] and fits and (is_whole or event["event_action"] == "resolve")):
            return 400
        self.taken.append(event)
        return 202


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        alert = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(self.server.answer(self.path, alert))
        self.send_header("Location", "/elsewhere")
        self.end_headers()

    def do_GET(self):
        self.server.fetched.append(self.path)
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def serving(server):
    with server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()
