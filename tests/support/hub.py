"""A stand-in for the Hugging Face Hub, with one data set. Paths and headers are those of its documentation."""

import hashlib
import json
import math
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

REPOSITORY = "owner/name"
TOKEN = "hf_allowed_to_read"


def _id(data):
    return hashlib.sha1(data).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.do_GET()

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        bucket = "api" if path.startswith("/api/") else "resolvers"
        hub.requests.append(path)
        if seconds := hub.limits_to_come.get(bucket):
            hub.limited_until.setdefault(bucket, time.monotonic() + seconds)
        if (left := hub.limited_until.get(bucket, 0) - time.monotonic()) > 0:
            hub.refused += 1
            policy = f'"fixed window";"{bucket}";q=500;w=300'
            return self._answer(
                429, {"RateLimit": f'"{bucket}";r=0;t={math.ceil(left)}', "RateLimit-Policy": policy}
            )
        needs_access = bucket == "resolvers" or path.endswith("/auth-check")
        if hub.gated and needs_access and self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self._answer(401, {"X-Error-Code": "GatedRepo"})
        asked = re.fullmatch(f"(?:/api)?/datasets/{REPOSITORY}(?:/([a-z-]+)(?:/([^/]+)/?(.*))?)?", path)
        if asked is None:
            return self._answer(401, {"X-Error-Code": "RepoNotFound"})
        action, revision, name = asked.groups("")
        commit = hub.head if revision in ("", "main") else revision
        files = hub.commits[commit]
        if action == "resolve":
            return self._send_file(commit, files[name])
        if action in ("tree", "paths-info"):
            names = parse_qs(body)["paths"] if body else files
            entries = [
                {"type": "file", "path": one, "size": len(files[one]), "oid": _id(files[one])}
                for one in names
                if one in files
            ]
            return self._answer(200, body=json.dumps(entries).encode())
        info = {"id": REPOSITORY, "sha": commit, "gated": hub.gated and "manual"}
        return self._answer(200, body=json.dumps(info).encode())

    def _send_file(self, commit, data):
        headers = {"ETag": f'"{_id(data)}"', "X-Repo-Commit": commit}
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, part = int(wanted[1]), data[int(wanted[1]) : int(wanted[2] or len(data)) + 1]
            headers["Content-Range"] = f"bytes {start}-{start + len(part) - 1}/{len(data)}"
            return self._answer(206, headers, part)
        return self._answer(200, headers, data)

    def _answer(self, status, headers=(), body=b""):
        self.send_response(status)
        for header in {**dict(headers), "Content-Length": len(body)}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    """Give `env` to a subprocess."""

    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits, self.head, self.gated = {}, "", False
        self.requests, self.limited_until, self.refused = [], {}, 0
        self.limits_to_come = {}
        self.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(home),
            "HF_TOKEN": "",
        }
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def commit(self, files):
        self.head = _id(repr(files).encode())
        self.commits[self.head] = files

    def limit(self, bucket, seconds):
        """`bucket` is "api" or "resolvers". The time runs from its next request, however late that comes."""
        self.limited_until.pop(bucket, None)
        self.limits_to_come[bucket] = seconds

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
