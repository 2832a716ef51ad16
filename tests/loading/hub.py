"""A small Hugging Face hub on loopback, which the real clients talk to."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
from huggingface_hub.utils import _http


class Hub:
    def __init__(self):
        self.commits = {}  # (repository, commit) -> {path: content}
        self.branches = {}  # (repository, branch) -> commit
        self.refused = None  # a pattern of paths that are answered with 429
        self.is_mirror = False  # which says 404, and not what is missing
        self.requests = []

    def push(self, repository, folder, branch="main"):
        files = {
            p.relative_to(folder).as_posix(): p.read_bytes() for p in sorted(folder.rglob("*")) if p.is_file()
        }
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[repository, commit], self.branches[repository, branch] = files, commit
        return commit

    def answer(self, path):
        """The status, the headers and the body."""
        self.requests.append(path)
        if self.refused and re.search(self.refused, path):
            return 429, {}, b""
        found = re.fullmatch(
            r"/api/models/(.+?)(?:/(revision|tree)/([^/]+)(?:/(.*))?)?", path
        ) or re.fullmatch(r"/(.+?)/(resolve)/([^/]+)/(.*)", path)
        repository, kind, revision, name = found.groups() if found else [None] * 4
        if not any(repository == known for known, _ in self.branches):
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        commit = self.branches.get((repository, revision or "main"), revision)
        if (files := self.commits.get((repository, commit))) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        headers, oid = (
            {"X-Repo-Commit": commit},
            {n: hashlib.sha1(data).hexdigest() for n, data in files.items()},
        )
        if kind == "resolve" and name in files:
            return 200, headers | {"ETag": f'"{oid[name]}"'}, files[name]
        listed = [n for n in files if n.startswith(name or "")]
        if kind == "resolve" or not listed:
            return 404, {} if self.is_mirror else headers | {"X-Error-Code": "EntryNotFound"}, b""
        tree = [{"type": "file", "path": n, "size": len(files[n]), "oid": oid[n]} for n in listed]
        info = {"id": repository, "sha": commit, "siblings": [{"rfilename": n} for n in files]}
        return 200, headers, json.dumps(tree if kind == "tree" else info).encode()


@contextmanager
def serving(hub):
    """Every request of the hub's client goes to `hub`, whatever host it names."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = hub.answer(unquote(urlsplit(self.path).path))
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    def to_loopback(request):
        request.url = request.url.copy_with(scheme="http", host="127.0.0.1", port=server.server_port)

    def client():
        with _http.default_client_factory() as usual:
            hooks = {"request": [*usual.event_hooks["request"], to_loopback]}
            return type(usual)(event_hooks=hooks, follow_redirects=True, trust_env=False)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        huggingface_hub.set_client_factory(client)
        try:
            yield hub
        finally:
            huggingface_hub.set_client_factory(_http.default_client_factory)
            server.shutdown()
