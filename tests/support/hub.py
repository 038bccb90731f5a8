"""A Hugging Face hub on loopback, for the real client to download from."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c0" * 20


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}  # name -> {file: bytes}
        self.gated = set()
        self.forbidden = set()  # as a proxy or a narrow token has it, with no reason given
        self.requests = []
        self.downloads = []
        self.starts = []  # the first byte that each download asked for
        self.ranges = True
        self.damage = lambda data: data
        self.most_bytes = None  # after which a connection drops
        self.stall_at = None  # bytes after which a reply waits for `carry_on`
        self.carry_on = threading.Event()

    def publish(self, name, folder):
        files = (path for path in folder.rglob("*") if path.is_file())
        self.repositories[name] = {p.relative_to(folder).as_posix(): p.read_bytes() for p in files}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        match = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)/(tree|resolve)/\w+/?(.*)", path)
        if not match or match[1] not in hub.repositories:
            return self._reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        repository, verb, name = match.groups()
        if repository in hub.forbidden:
            return self._reply(403, b"", {})
        files = hub.repositories[repository]
        if verb == "tree":
            tree = [
                {"type": "file", "path": n, "size": len(d), "oid": "0"} for n, d in files.items()
            ]
            return self._reply(200, json.dumps(tree).encode(), {})
        if repository in hub.gated:
            return self._reply(403, b"", {"X-Error-Code": "GatedRepo"})
        return self._file(name, files[name])

    def _file(self, name, data):
        hub, git = self.server, hashlib.sha1(b"blob %d\0" % len(data) + data)
        etag = (git if name.endswith(".json") else hashlib.sha256(data)).hexdigest()
        headers = {"ETag": f'"{etag}"', "X-Repo-Commit": COMMIT}
        if self.command == "HEAD":
            return self._reply(200, data, headers)
        asked = hub.ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        start, stop = (int(asked[1]), int(asked[2]) + 1) if asked else (0, None)
        hub.downloads.append(name)
        hub.starts.append(start)
        body = hub.damage(data)[start:stop]
        self._reply(206 if asked else 200, body, headers, hub.stall_at or hub.most_bytes)
        if hub.stall_at:
            hub.carry_on.wait()

    do_HEAD = do_GET

    def _reply(self, status, body, headers, most=None):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:most])

    def log_message(self, *_):
        pass
