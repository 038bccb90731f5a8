"""A Hugging Face hub on loopback, for the real clients to download from, over HTTP or Xet."""

import hashlib
import itertools
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c0" * 20
_XET_CHUNK = 8192  # bytes, stored uncompressed


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}  # name -> {file: bytes}
        self.branches = {}  # (name, branch) -> (commit, {file: bytes}), beside the main one
        self.vanished = set()  # revisions. Any other unknown one stands for the main branch
        self.gated = set()
        self.forbidden = set()  # as a proxy or a narrow token has it, with no reason given
        self.requests = []
        self.downloads = []
        self.starts = []  # the first byte that each download asked for
        self.ranges = True
        self.damage = lambda data: data
        self.refusals = {"tree": [], "HEAD": [], "GET": []}  # each (status, headers), used once
        self.most_bytes = None  # after which a connection drops
        self.stall_at = None  # bytes after which a reply waits for `carry_on`
        self.carry_on = threading.Event()
        self.xet = False  # whether it offers weights over Xet too
        self.xet_broken = False
        self.xet_starts = []
        self.by_hash = {}

    def publish(self, name, folder):
        files = (path for path in folder.rglob("*") if path.is_file())
        self.repositories[name] = {p.relative_to(folder).as_posix(): p.read_bytes() for p in files}

    def at(self, name, revision):
        for (repository, branch), (commit, files) in self.branches.items():
            if repository == name and revision in (branch, commit):
                return commit, files
        return COMMIT, self.repositories[name]

    def handle_error(self, request, address):
        """Clients hang up in the middle of replies."""


def _xorb(data):
    chunks = (data[at : at + _XET_CHUNK] for at in range(0, len(data), _XET_CHUNK))
    return b"".join((b"\0" + len(chunk).to_bytes(3, "little")) * 2 + chunk for chunk in chunks)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append(unquote(path))
        if path.startswith("/xet/"):
            return self._xet(path)
        match = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)/(tree|resolve)/([^/]+)/?(.*)", path)
        if not match or match[1] not in hub.repositories:
            return self._reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        repository, verb, revision, name = map(unquote, match.groups())
        if repository in hub.forbidden:
            return self._reply(403, b"", {})
        if revision in hub.vanished:
            return self._reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        if refusals := hub.refusals[verb if verb == "tree" else self.command]:
            status, headers = refusals.pop(0)
            return self._reply(status, b"", headers)
        commit, files = hub.at(repository, revision)
        if verb == "tree":
            tree = [
                {"type": "file", "path": n, "size": len(d), "oid": "0"} for n, d in files.items()
            ]
            return self._json(tree)
        if repository in hub.gated:
            return self._reply(403, b"", {"X-Error-Code": "GatedRepo"})
        return self._file(name, files[name], commit)

    do_HEAD = do_GET

    def _file(self, name, data, commit):
        hub, git = self.server, hashlib.sha1(b"blob %d\0" % len(data) + data)
        etag = (git if name.endswith(".json") else hashlib.sha256(data)).hexdigest()
        headers = {"ETag": f'"{etag}"', "X-Repo-Commit": commit}
        if hub.xet and name.endswith((".gguf", ".safetensors")):
            hub.by_hash[etag] = data
            headers |= {"X-Xet-Hash": etag, "X-Xet-Refresh-Route": f"{hub.url}/xet/token"}
        if self.command == "HEAD":
            return self._reply(200, data, headers)
        start, stop = (hub.ranges and self._range()) or (0, None)
        hub.downloads.append(name)
        hub.starts.append(start)
        body = hub.damage(data)[start:stop]
        if partly := hub.ranges and self._range():
            headers["Content-Range"] = f"bytes {start}-{start + len(body) - 1}/{len(data)}"
        stall_at = hub.stall_at
        self._reply(206 if partly else 200, body, headers, stall_at or hub.most_bytes)
        if stall_at:
            hub.carry_on.wait()
            self.wfile.write(body[stall_at:])

    def _xet(self, path):
        """The token, the first version of the reconstruction API, and the chunks."""
        hub = self.server
        if path == "/xet/token":
            return self._json({"accessToken": "t", "exp": 2**32, "casUrl": f"{hub.url}/xet"})
        match = re.fullmatch(r"/xet/(v1/reconstructions|xorb)/(\w+)(?:/(\d+)-(\d+))?", path)
        if hub.xet_broken or not match:
            return self._reply(404, b"", {})
        data = hub.damage(hub.by_hash[match[2]])
        if match[1] != "xorb":
            return self._reconstruction(match[2], data)
        if hub.stall_at and int(match[3]) >= hub.stall_at:
            hub.carry_on.wait()
        return self._reply(206, _xorb(data[int(match[3]) : int(match[4])]), {})

    def _reconstruction(self, digest, data):
        """One term, or two where replies stall: more could take up all of the client's slots."""
        hub, (start, stop) = self.server, self._range() or (0, None)
        if start >= len(data):
            return self._reply(416, b"", {})
        hub.xet_starts.append(start)
        offset, terms, places = start % _XET_CHUNK, [], {}
        edges = {start - offset, min(stop or len(data), len(data))}
        if min(edges) < (hub.stall_at or 0) < max(edges):
            edges.add(hub.stall_at)
        for first, end in itertools.pairwise(sorted(edges)):
            url = f"{hub.url}/xet/xorb/{digest}/{first}-{end}"
            name = hashlib.sha256(url.encode()).hexdigest()
            chunks = {"start": 0, "end": len(range(first, end, _XET_CHUNK))}
            stored = {"start": 0, "end": len(_xorb(data[first:end])) - 1}
            terms.append({"hash": name, "unpacked_length": end - first, "range": chunks})
            places[name] = [{"range": chunks, "url": url, "url_range": stored}]
        return self._json({"offset_into_first_range": offset, "terms": terms, "fetch_info": places})

    def _range(self):
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        return asked and (int(asked[1]), int(asked[2]) + 1 if asked[2] else None)

    def _json(self, value):
        self._reply(200, json.dumps(value).encode(), {})

    def _reply(self, status, body, headers, most=None):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:most])

    def log_message(self, *_):
        pass
