"""A mock Hugging Face Hub on loopback, with the routes that the real clients use to read and commit."""

import base64
import fnmatch
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

ATTRIBUTES = b"*.parquet filter=lfs diff=lfs merge=lfs -text\n"


def is_lfs_file(name):
    return name.endswith((".parquet", ".gz", ".png", ".gif"))


def compute_sha256(content):
    return hashlib.sha256(content).hexdigest()


def compute_blob_id(name, content):
    stored = f"pointer to {compute_sha256(content)}".encode() if is_lfs_file(name) else content
    return hashlib.sha1(b"blob %d\0%b" % (len(stored), stored)).hexdigest()


def make_tree_entry(repo, name, content):
    listed = {"type": "file", "path": name, "size": len(content), "oid": compute_blob_id(name, content)}
    if is_lfs_file(name) and repo.startswith("xet/"):  # a repository that keeps no SHA-256 of large files
        listed["xetHash"] = compute_sha256(b"xet" + content)
    elif is_lfs_file(name):
        listed["lfs"] = {"oid": compute_sha256(content), "size": len(content), "pointerSize": 130}
    return listed


class HubHttpError(Exception):
    """Its arguments are a status and the Hub's error code."""


class MockHubServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), HubRequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # id -> commit -> path -> content; the last commit is main
        self.private = {}
        self.uploads = {}
        self.is_down = False
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def commit(self, repo, changes):
        """`changes` maps a path to its content, or to None to delete it."""
        history = self.repos.setdefault(repo, {})
        files = (self.get_commit(repo, "main")[1] if history else {}) | changes
        sha = hashlib.sha1(f"{repo} {len(history)}".encode()).hexdigest()
        history[sha] = {name: content for name, content in files.items() if content is not None}
        return sha

    def get_commit(self, repo, revision="main"):
        if repo not in self.repos:
            raise HubHttpError(404, "RepoNotFound")
        sha = list(self.repos[repo])[-1] if revision == "main" else revision
        if sha not in self.repos[repo]:
            raise HubHttpError(404, "RevisionNotFound")
        return sha, self.repos[repo][sha]


class HubRequestHandler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def send_content(self, content, status=200, headers=()):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for key, value in {"Content-Length": len(content), **dict(headers)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def dispatch(self):
        url = urlsplit(self.path)
        self.query = parse_qs(url.query)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        api = "/api/datasets/([^/]+/[^/]+)"
        routes = {
            "/api/repos/create": self.create_repo,
            "/api/validate-yaml": lambda: self.send_content({}),
            f"{api}(?:/revision/([^/]+))?": self.get_info,
            f"{api}/tree/([^/]+)/?(.*)": self.list_tree,
            f"{api}/paths-info/([^/]+)": self.get_paths_info,
            f"{api}/preupload/main": self.plan_upload,
            f"{api}/commit/main": self.commit,
            "/datasets/([^/]+/[^/]+)/resolve/([^/]+)/(.+)": self.get_file,
            "/datasets/.+/info/lfs/objects/batch": self.start_lfs_batch,
            "/upload": self.upload,
        }
        try:
            if self.server.is_down:
                raise HubHttpError(403, "Unavailable")
            for pattern, handler in routes.items():
                if match := re.fullmatch(pattern, unquote(url.path)):
                    return handler(*match.groups())
            raise HubHttpError(404, "NoSuchRoute")
        except HubHttpError as error:
            status, code = error.args
            self.send_content({"error": code}, status, {"X-Error-Code": code})

    do_GET = do_HEAD = do_POST = do_PUT = dispatch

    def create_repo(self):
        request = json.loads(self.body)
        repo = f"{request['organization']}/{request['name']}"
        if not (exists := repo in self.server.repos):
            self.server.commit(repo, {".gitattributes": ATTRIBUTES})
            self.server.private[repo] = request.get("private") or request.get("visibility") == "private"
        self.send_content({"url": f"{self.server.url}/datasets/{repo}"}, 409 if exists else 200)

    def get_info(self, repo, revision):
        sha, files = self.server.get_commit(repo, revision or "main")
        self.send_content({"id": repo, "sha": sha, "siblings": [{"rfilename": name} for name in files]})

    def list_entries(self, repo, revision):
        files = self.server.get_commit(repo, revision)[1]
        directories = {name[: slash.start()] for name in files for slash in re.finditer("/", name)}
        return [{"type": "directory", "path": name, "oid": "0" * 40} for name in sorted(directories)] + [
            make_tree_entry(repo, name, content) for name, content in files.items()
        ]

    def list_tree(self, repo, revision, directory):
        prefix, is_recursive = (
            f"{directory}/" if directory else "",
            self.query.get("recursive", [""])[0].lower() == "true",
        )
        entries = [item for item in self.list_entries(repo, revision) if item["path"].startswith(prefix)]
        if not entries:
            raise HubHttpError(404, "EntryNotFound")
        self.send_content(
            [item for item in entries if is_recursive or "/" not in item["path"].removeprefix(prefix)]
        )

    def get_paths_info(self, repo, revision):
        paths = parse_qs(self.body.decode())["paths"]
        self.send_content([item for item in self.list_entries(repo, revision) if item["path"] in paths])

    def get_file(self, repo, revision, name):
        sha, files = self.server.get_commit(repo, revision)
        if name not in files:
            raise HubHttpError(404, "EntryNotFound")
        content = files[name]
        headers = {
            "X-Repo-Commit": sha,
            "ETag": f'"{compute_sha256(content) if is_lfs_file(name) else compute_blob_id(name, content)}"',
        }
        if not (span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            return self.send_content(content, 200, headers)
        self.send_content(content[int(span[1]) : int(span[2] or len(content)) + 1], 206, headers)

    def plan_upload(self, repo):
        ignored = self.server.get_commit(repo)[1].get(".gitignore", b"").decode().split()
        results = [
            {
                "path": file["path"],
                "uploadMode": "lfs" if is_lfs_file(file["path"]) else "regular",
                "shouldIgnore": any(fnmatch.fnmatch(file["path"], pattern) for pattern in ignored),
            }
            for file in json.loads(self.body)["files"]
        ]
        self.send_content({"files": results})

    def start_lfs_batch(self):
        actions = {"actions": {"upload": {"href": f"{self.server.url}/upload"}}}
        self.send_content({"objects": [item | actions for item in json.loads(self.body)["objects"]]})

    def upload(self):
        self.server.uploads[compute_sha256(self.body)] = self.body
        self.send_content({})

    def commit(self, repo):
        header, *lines = map(json.loads, self.body.splitlines())
        if header["value"].get("parentCommit") not in (None, self.server.get_commit(repo)[0]):
            raise HubHttpError(412, "StaleParent")
        content = {
            "file": lambda value: base64.b64decode(value["content"]),
            "lfsFile": lambda value: self.server.uploads[value["oid"]],
            "deletedFile": lambda value: None,
        }
        sha = self.server.commit(
            repo, {item["value"]["path"]: content[item["key"]](item["value"]) for item in lines}
        )
        self.send_content({"commitOid": sha, "commitUrl": f"{self.server.url}/datasets/{repo}/commit/{sha}"})
