"""As much of the Hugging Face hub's HTTP interface as its clients need, serving folders on loopback."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from huggingface_hub import constants

_LARGE_BYTES = 1 << 20


class Hub(ThreadingHTTPServer):
    def __init__(self, repositories, home):
        """`repositories` gives the folder of each `owner/name`. The owner `gated` refuses access."""
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repositories, self.downloads = repositories, []
        self.created, self.uploaded, self.deleted = [], {}, []
        self.answers = threading.Event()
        self.answers.set()
        self.large_files, self.on_large_file = {}, lambda: None
        """Those sent through LFS, by hash. The hook is called when one is announced, and when it has arrived."""
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.environment = {"HF_ENDPOINT": self.url, "HF_HUB_OFFLINE": "0", "HF_HOME": str(home), "HF_TOKEN": ""}

    def serve_this_process(self, monkeypatch):
        """Point the client here. It has read the environment already, so its constants are patched."""
        settings = {
            "ENDPOINT": self.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": self.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": self.environment["HF_HOME"],
            "HF_HUB_OFFLINE": False,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("HF_TOKEN", "dummy")

    def __enter__(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.answers.set()
        self.shutdown()
        self.server_close()


def _hash(data):
    return hashlib.sha1(data).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.answers.wait()
        url = urlsplit(self.path)
        match = re.fullmatch(
            r"/(?:api/)?(?:models/|datasets/)?([^/]+/[^/]+)/?(\w+(?:-info)?)?/?([^/]*)/?(.*)", url.path
        )
        name, action, path = (match[1], match[2], unquote(match[4])) if match else ("", "", "")
        if url.path.endswith("/auth-check/write"):
            return self._json({})
        if name.startswith("gated/"):
            return self._send(403, {"X-Error-Code": "GatedRepo"})
        if name not in self.server.repositories:
            return self._send(404, {"X-Error-Code": "RepoNotFound"})
        root = self.server.repositories[name]
        files = {str(file.relative_to(root)): file.read_bytes() for file in sorted(root.rglob("*")) if file.is_file()}
        commit = _hash(b"".join(files.values()))
        if action in (None, "revision"):
            siblings = [{"rfilename": file} for file in files]
            return self._json({"id": name, "sha": commit, "siblings": siblings, "private": "public" not in name})
        if action == "tree" and (root / path).is_dir():
            is_recursive = parse_qs(url.query).get("recursive", [""])[0].lower() == "true"
            below = (str(item.relative_to(root)) for item in (root / path).glob("**/*" if is_recursive else "*"))
            return self._json([_entry(item, files.get(item)) for item in sorted(below)])
        if action != "resolve" or path not in files:
            return self._send(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        data, headers = files[path], {"ETag": f'"{_hash(files[path])}"', "X-Repo-Commit": commit}
        if self.command == "GET":
            self.server.downloads.append(path)
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self._send(206, headers, data[int(span[1]) : int(span[2]) + 1])
        return self._send(200, headers, data)

    do_HEAD = do_GET

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/api/repos/create":
            if (asked := json.loads(body))["organization"] == "gated":
                return self._send(403, {})
            self.server.created.append(asked)
            return self._json({"url": f"{self.server.url}/{asked['organization']}/{asked['name']}"})
        if "/preupload/" in self.path:
            files = json.loads(body)["files"]
            modes = [{"uploadMode": "lfs" if file["size"] > _LARGE_BYTES else "regular"} for file in files]
            return self._json({"files": [f | m | {"shouldIgnore": False} for f, m in zip(files, modes, strict=True)]})
        if self.path.endswith("/lfs/objects/batch"):
            self.server.on_large_file()
            actions = {"actions": {"upload": {"href": f"{self.server.url}/lfs"}}}
            return self._json({"objects": [item | actions for item in json.loads(body)["objects"]]})
        if "/commit/" in self.path:
            for file in (line["value"] for line in map(json.loads, body.splitlines()) if line["key"] != "header"):
                if not file.keys() & {"oid", "content"}:
                    self.server.deleted.append(file["path"])
                    continue
                data = self.server.large_files[file["oid"]] if "oid" in file else base64.b64decode(file["content"])
                self.server.uploaded[file["path"]] = data
            return self._json({"commitUrl": f"{self.server.url}/owner/name/commit/0", "commitOid": "0"})
        return self._json({})

    def do_PUT(self):
        data = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.large_files[hashlib.sha256(data).hexdigest()] = data
        self.server.on_large_file()
        self._json({})

    def log_message(self, *_):
        pass

    def _json(self, value):
        self._send(200, {"Content-Type": "application/json"}, json.dumps(value).encode())

    def _send(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


def _entry(path, data):
    kind = "directory" if data is None else "file"
    return {"type": kind, "path": path, "size": len(data or b""), "oid": _hash(data or path.encode())}
