"""A webhook's receiver, on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from tests.support.waiting import wait_for


class Post(NamedTuple):
    headers: dict
    body: bytes
    status: int

    @property
    def json(self):
        return json.loads(self.body)


class Receiver:
    """It answers with `status` and `headers`, and not before `may_answer` is set."""

    def __init__(self, path="/s3cret"):
        self.posts, self.status, self.headers = [], 200, {}
        self.may_answer = threading.Event()
        self.may_answer.set()
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body, status = self.rfile.read(int(self.headers["Content-Length"])), receiver.status
                receiver.posts.append(Post(dict(self.headers), body, status))
                receiver.may_answer.wait(90)
                self.send_response(status)
                for header in receiver.headers.items():
                    self.send_header(*header)
                self.end_headers()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}{path}"

    def texts(self, experiment=None, kind=None):
        """Of the messages that it has taken."""
        taken = [each.json for each in self.posts if each.status == 200]
        return [
            each["text"]
            for each in taken
            if experiment in (None, each["experiment"]) and kind in (None, each["type"])
        ]

    def wait_for(self, words, experiment=None):
        def found():
            return next((text for text in self.texts(experiment) if words in text), None)

        return wait_for(found, f"a message with {words!r}")

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.02]).start()
        return self

    def __exit__(self, *_):
        self.may_answer.set()
        self._server.shutdown()
        self._server.server_close()
