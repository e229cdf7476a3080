"""The part of the hub's HTTP API that downloads use, on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c0ffee" + "0" * 34


class MockHub(ThreadingHTTPServer):
    """Serves `files` as acme/model, and `others` by name. acme/gated is gated."""

    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files = files
        self.others = {}
        self.refused = set()
        self.requests = []
        self.user_agents = set()
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def downloads(self):
        gets = (path for method, path in self.requests if method == "GET" and "/resolve/" in path)
        return sorted(path.split("/", 5)[5] for path in gets)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append((self.command, self.path))
        hub.user_agents.add(self.headers["User-Agent"])
        path = self.path.partition("?")[0].removeprefix("/api/models")
        _, owner, name, action, revision, *file = (*path.split("/", 5), "", "")[:7]
        file = "".join(file)
        files = {"model": hub.files, **hub.others}.get(name) if owner == "acme" else None
        self.commit = COMMIT if name == "model" else hashlib.sha1(name.encode()).hexdigest()
        if (owner, name) == ("acme", "gated"):
            self._refuse(401, "GatedRepo")
        elif files is None:
            self._refuse(401, "RepoNotFound")
        elif revision not in ("main", self.commit):
            self._refuse(404, "RevisionNotFound")
        elif action == "revision":
            siblings = [{"rfilename": name} for name in files]
            self._send(200, json.dumps({"id": "acme/model", "siblings": siblings}).encode())
        elif file in hub.refused:
            self._refuse(400, "")
        elif file in files:
            self._send(200, files[file])
        else:
            self._refuse(404, "EntryNotFound")

    def do_HEAD(self):
        self.do_GET()

    def _refuse(self, status, code):
        self._send(status, b"{}", {"X-Error-Code": code})

    def _send(self, status, body, headers=None):
        self.send_response(status)
        facts = {"X-Repo-Commit": self.commit, "ETag": hashlib.sha1(body).hexdigest()}
        for name, value in {**facts, "Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
