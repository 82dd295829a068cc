"""As much of the Hub's HTTP API as publishing and loading need, on loopback. Weights go through LFS, as on the Hub."""

import base64
import hashlib
import json
import re
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_stand_in"
REPO = r"([\w.-]+/[\w.-]+)"


@dataclass
class Repo:
    private: bool
    gated: str | bool = False
    files: dict[str, bytes] = field(default_factory=dict)

    @property
    def sha(self):
        return hashlib.sha1(repr(sorted(self.files.items())).encode()).hexdigest()


class StandInHub(ThreadingHTTPServer):
    """`requests` names each call. A call in `ignored` succeeds and does nothing; one in `dropped` gets no answer."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.blobs, self.requests, self.ignored, self.dropped = {}, {}, [], set(), set()


class Handler(BaseHTTPRequestHandler):
    ROUTES = {
        "POST /api/repos/create": "create",
        "POST /api/validate-yaml": "validate",
        r"PUT /lfs/(\w+)": "store",
        f"PUT /api/models/{REPO}/settings": "settings",
        f"GET /api/models/{REPO}(?:/revision/[^/]+)?": "info",
        f"GET /api/models/{REPO}/tree/[^/]+/?(.*)": "tree",
        f"POST /api/models/{REPO}/preupload/main": "preupload",
        f"POST /api/models/{REPO}/commit/main": "commit",
        rf"POST /{REPO}\.git/info/lfs/objects/batch": "batch",
        f"(?:GET|HEAD) /{REPO}/resolve/[^/]+/(.+)": "download",
    }

    def answer(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        for pattern, name in self.ROUTES.items():
            if match := re.fullmatch(pattern, f"{self.command} {unquote(urlsplit(self.path).path)}"):
                self.server.requests.append(name)
                if name in self.server.dropped:
                    return None
                if name in self.server.ignored:
                    return self.reply({})
                arguments = list(match.groups())
                if REPO in pattern:
                    repo = arguments[0] = self.server.repos.get(match[1])
                    if repo is None or repo.private and self.headers.get("Authorization") != f"Bearer {TOKEN}":
                        return self.reply({}, 404, {"X-Error-Code": "RepoNotFound"})
                return getattr(self, name)(*arguments)
        return self.reply({}, 404)

    do_GET = do_HEAD = do_POST = do_PUT = answer

    def reply(self, content, status=200, headers=None):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *_):
        pass

    def create(self):
        asked = json.loads(self.body)
        name = f"{asked['organization'] or 'me'}/{asked['name']}"
        status = 409 if name in self.server.repos else 200
        self.server.repos.setdefault(name, Repo(private=asked.get("visibility") == "private"))
        self.reply({"url": f"{self.server.url}/{name}"}, status)

    def validate(self):
        self.reply({})

    def settings(self, repo):
        repo.gated = json.loads(self.body)["gated"]
        self.reply({})

    def info(self, repo):
        siblings = [{"rfilename": name} for name in repo.files]
        self.reply({"id": "", "private": repo.private, "gated": repo.gated, "sha": repo.sha, "siblings": siblings})

    def tree(self, repo, folder):
        names = [name for name in repo.files if name.startswith(folder)]
        self.reply([{"type": "file", "path": name, "size": len(repo.files[name]), "oid": name} for name in names])

    def preupload(self, repo):
        names = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {name: "lfs" if name.endswith(".safetensors") else "regular" for name in names}
        self.reply({"files": [{"path": name, "uploadMode": modes[name], "shouldIgnore": False} for name in names]})

    def batch(self, repo):
        objects = json.loads(self.body)["objects"]
        for blob in objects:
            if blob["oid"] not in self.server.blobs:
                blob["actions"] = {"upload": {"href": f"{self.server.url}/lfs/{blob['oid']}"}}
        self.reply({"transfer": "basic", "objects": objects})

    def store(self, oid):
        self.server.blobs[oid] = self.body
        self.reply({})

    def commit(self, repo):
        for line in map(json.loads, self.body.splitlines()):
            kind, file = line["key"], line["value"]
            if kind == "file":
                repo.files[file["path"]] = base64.b64decode(file["content"])
            elif kind == "lfsFile":
                repo.files[file["path"]] = self.server.blobs[file["oid"]]
            elif kind == "deletedFile":
                del repo.files[file["path"]]
        name = re.search(f"/api/models/{REPO}", self.path)[1]
        self.reply({"commitUrl": f"{self.server.url}/{name}/commit/{repo.sha}", "commitOid": repo.sha})

    def download(self, repo, name):
        if name not in repo.files:
            return self.reply({}, 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": repo.sha})
        etag = hashlib.sha256(repo.files[name]).hexdigest()
        return self.reply(repo.files[name], 200, {"ETag": f'"{etag}"', "X-Repo-Commit": repo.sha})
