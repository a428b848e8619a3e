import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
from huggingface_hub import constants


class HubHandler(BaseHTTPRequestHandler):
    """As much of the Hub as it takes to serve org/model."""

    def do_GET(self):
        path, files = unquote(urlsplit(self.path).path), self.server.files
        commit = self.server.commit
        self.server.requests.append(path)
        if self.server.hangs:
            self.server.released.wait()
        elif self.server.status:
            self.reply(self.server.status)
        elif "/org/model" not in path:
            self.reply(404, error="RepoNotFound")
        elif path.endswith("/revision/nope"):
            self.reply(404, error="RevisionNotFound")
        elif "/tree/" in path and not self.server.has_tree:
            self.reply(404)
        elif "/tree/" in path:
            tree = [{"type": "file", "path": name, "size": len(body), "oid": "0" * 40} for name, body in files.items()]
            self.reply(200, json.dumps(tree).encode())
        elif path.startswith("/api/"):
            listing = {"id": "org/model", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            self.reply(200, json.dumps(listing).encode())
        elif self.server.gated:
            self.reply(403, error="GatedRepo")
        elif path.split("/", 5)[5] not in files:
            self.reply(404, error="EntryNotFound")
        else:
            self.reply(200, files[path.split("/", 5)[5]])

    do_HEAD = do_GET

    def reply(self, status, body=b"", error=""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", self.server.commit)
        self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(stores, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), HubHandler)
    server.files = {}
    server.requests, server.gated, server.has_tree = [], False, True
    server.commit, server.status, server.hangs, server.released = "a" * 40, None, False, threading.Event()
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    huggingface_hub.close_session()
    yield server
    server.released.set()
    huggingface_hub.close_session()
    server.shutdown()
    server.server_close()
