"""A server on loopback that answers for data sets as the Hub does."""

import hashlib
import json
import re
import socket
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from urllib.parse import parse_qs, unquote, urlsplit

import datasets
from huggingface_hub import HfFileSystem, constants

TOKEN = "hf_granted"
_FILE = re.compile(r"/datasets/(?P<repo>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<path>.+)")
_API = re.compile(r"/api/datasets/(?P<repo>[^/]+/[^/]+)(/(?P<call>[\w-]+)/(?P<revision>[^/]+)/?(?P<path>.*))?")


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}
        """For each data set, its files at `main` and at each commit."""
        self.gated = set()
        self.drops = {}
        """For a file, how many more of its answers break off halfway."""
        self.served = []

    def commit(self, repo, files):
        digest = hashlib.sha1(repr((repo, sorted(files.items()))).encode()).hexdigest()
        self.revisions.setdefault(repo, {}).update(dict.fromkeys(("main", digest), (digest, files)))
        HfFileSystem.clear_instance_cache()
        return digest


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def answer(self):
        url = urlsplit(self.path)
        form = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        if not (match := _FILE.fullmatch(url.path) or _API.fullmatch(url.path)):
            return self.refuse(404, "")
        repo, path = match["repo"], unquote(match["path"] or "")
        if repo not in self.server.revisions:
            return self.refuse(401, "RepoNotFound")
        if not (found := self.server.revisions[repo].get(match["revision"] or "main")):
            return self.refuse(404, "RevisionNotFound")
        commit, files = found
        if match.re is _FILE:
            return self.send_file(repo, commit, path, files.get(path))
        entries = _entries(files)
        if match["call"] == "paths-info":
            return self.send_json([entries[name] for name in form["paths"] if name in entries])
        if match["call"] != "tree":
            return self.send_json({"id": repo, "sha": commit, "siblings": [{"rfilename": name} for name in files]})
        if path and entries.get(path, {}).get("type") != "directory":
            return self.refuse(404, "EntryNotFound")
        depth = None if "recursive=true" in url.query.lower() else 1
        self.send_json(
            [entries[name] for name in entries if PurePosixPath(path) in PurePosixPath(name).parents[:depth]]
        )

    do_GET = do_HEAD = do_POST = answer

    def send_file(self, repo, commit, path, content):
        """The card of a gated set is public."""
        if repo in self.server.gated and path != "README.md" and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.refuse(403 if self.headers["Authorization"] else 401, "GatedRepo")
        if content is None:
            return self.refuse(404, "EntryNotFound", {"X-Repo-Commit": commit})
        status, headers = 200, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(content).hexdigest()}"'}
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, size = int(span[1]), len(content)
            content = content[start : int(span[2] or size) + 1]
            status, headers["Content-Range"] = 206, f"bytes {start}-{start + len(content) - 1}/{size}"
        drops = self.command == "GET" and self.server.drops.get(path, 0) > 0
        if drops:
            self.server.drops[path] -= 1
        if self.command == "GET":
            self.server.served.append(path)
        self.send(status, content, headers, drops)

    def refuse(self, status, code, headers=None):
        self.send(status, b"{}", {"X-Error-Code": code} | (headers or {}))

    def send_json(self, value):
        self.send(200, json.dumps(value).encode(), {"Content-Type": "application/json"})

    def send(self, status, body, headers, drops=False):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if drops else body)
        self.close_connection = drops


def _entries(files):
    folders = {str(folder) for name in files for folder in PurePosixPath(name).parents[:-1]}
    entries = {name: {"type": "directory", "path": name, "oid": "0" * 40, "size": 0} for name in sorted(folders)}
    for name, content in files.items():
        entries[name] = {"type": "file", "path": name, "oid": hashlib.sha1(content).hexdigest(), "size": len(content)}
    return entries


@contextmanager
def local_hub(folder, monkeypatch):
    """The Hub's clients ask this server and no other, have empty caches and no token, and try again at once."""
    hub, look_up, sleep = Hub(), socket.getaddrinfo, time.sleep

    def only_loopback(host, *args, **options):
        if host != "127.0.0.1":
            raise socket.gaierror(f"{host} is not the test's server")
        return look_up(host, *args, **options)

    settings = {
        constants: {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(folder / "hub"),
            "HF_TOKEN_PATH": str(folder / "token"),
            "HF_HUB_OFFLINE": False,
        },
        datasets.config: {
            "HF_ENDPOINT": hub.url,
            "HUB_DATASETS_URL": hub.url + "/datasets/{repo_id}/resolve/{revision}/{path}",
            "HF_DATASETS_CACHE": folder / "datasets",
            "DOWNLOADED_DATASETS_PATH": folder / "downloads",
            "EXTRACTED_DATASETS_PATH": folder / "extracted",
            "HF_HUB_OFFLINE": False,
            "HF_UPDATE_DOWNLOAD_COUNTS": False,  # These two are services on other hosts.
            "USE_PARQUET_EXPORT": False,
        },
        socket: {"getaddrinfo": only_loopback},
        time: {"sleep": lambda seconds: sleep(min(seconds, 0.02))},
    }
    for module, values in settings.items():
        for name, value in values.items():
            monkeypatch.setattr(module, name, value)
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=hub.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield hub
    finally:
        hub.shutdown()
        hub.server_close()
        HfFileSystem.clear_instance_cache()
