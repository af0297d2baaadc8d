"""A stand-in for the Hugging Face Hub on this machine."""

import base64
import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

from huggingface_hub import constants

COMMIT = "a" * 40


class HubServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}  # each one's file contents, by path
        self.is_private = {}
        self.fetched = set()
        self.failures = []  # status codes for the next requests; None drops the connection


class HubHandler(BaseHTTPRequestHandler):
    def parse_path(self):
        path = unquote(urlparse(self.path).path).removeprefix("/api").removeprefix("/datasets").removeprefix("/models")
        owner, name, action, revision, file = [*path[1:].split("/", 4), "", "", "", ""][:5]
        return f"{owner}/{name}", action, revision, file

    def do_GET(self):
        repo_id, action, revision, file = self.parse_path()
        if self.server.failures:
            status = self.server.failures.pop()
            return self.respond({}, status) if status else None
        if repo_id == "lab/gated":
            return self.respond({}, 403, {"X-Error-Code": "GatedRepo"})
        if repo_id not in self.server.repositories:
            return self.respond({}, 404, {"X-Error-Code": "RepoNotFound"})
        if revision not in ("", "main", "v2.1", COMMIT):
            return self.respond({}, 404, {"X-Error-Code": "RevisionNotFound"})
        files = self.server.repositories[repo_id]
        digests = {path: hashlib.sha1(content).hexdigest() for path, content in files.items()}
        if action == "resolve":
            self.server.fetched.add(file)
            return self.respond(files[file], 200, {"ETag": digests[file], "X-Repo-Commit": COMMIT})
        if action == "tree":
            return self.respond([{"type": "file", "path": p, "size": len(files[p]), "oid": digests[p]} for p in files])
        return self.respond({"id": repo_id, "sha": COMMIT, "private": self.server.is_private.get(repo_id)})

    do_HEAD = do_GET

    def do_POST(self):
        repo_id, action, _, _ = self.parse_path()
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if repo_id == "repos/create":
            request = json.loads(body)
            repo_id = f"{request['organization']}/{request['name']}"
            self.server.repositories.setdefault(repo_id, {})
            self.server.is_private.setdefault(repo_id, request.get("private") or request.get("visibility") == "private")
            return self.respond({"url": f"{self.server.endpoint}/{repo_id}"})
        if action == "preupload":
            paths = [file["path"] for file in json.loads(body)["files"]]
            return self.respond({"files": [{"path": p, "uploadMode": "regular", "shouldIgnore": False} for p in paths]})
        if action == "commit":
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            self.server.repositories[repo_id] |= {file["path"]: base64.b64decode(file["content"]) for file in files}
            return self.respond({"commitUrl": f"{self.server.endpoint}/{repo_id}/commit/{COMMIT}", "commitOid": COMMIT})
        return self.respond({})

    def respond(self, content, status=200, headers=None):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in ((headers or {}) | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def serve_hub(monkeypatch, cache_directory):
    """Point `huggingface_hub` at a new server."""
    with HubServer() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("HF_TOKEN", "hf_test")
        monkeypatch.setattr("rehearse.core.hub.RETRY_DELAYS_SECONDS", (0, 0, 0))
        settings = {
            "ENDPOINT": server.endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_CACHE": str(cache_directory),
            "HF_HUB_ETAG_TIMEOUT": 10**10,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        yield server
        server.shutdown()
