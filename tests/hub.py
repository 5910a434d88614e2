"""A Hugging Face Hub on the loopback address: enough of its API for the real client."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_test"


class Hub(ThreadingHTTPServer):
    """Every repository is private to `TOKEN`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.revisions = {}  # (repository, branch or commit) -> (commit, {path: bytes})
        self.downloads = []
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def commit(self, repository, files, branch="main"):
        commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.revisions[repository, branch] = self.revisions[repository, commit] = commit, files
        return commit

    def add_folder(self, repository, folder, branch="main"):
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        return self.commit(repository, files, branch)


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self):
        route = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(\w+)/([^/]+)/?(.*))?", urlsplit(self.path).path)
        if not route:
            return self.reply({}, 404)
        repository, action, revision, path = route[1], route[2], unquote(route[3] or "main"), unquote(route[4] or "")
        if self.headers["Authorization"] != f"Bearer {TOKEN}" or (repository, "main") not in self.server.revisions:
            return self.reply({}, 401, X_Error_Code="RepoNotFound")
        if (repository, revision) not in self.server.revisions:
            return self.reply({}, 404, X_Error_Code="RevisionNotFound")
        commit, files = self.server.revisions[repository, revision]
        oids = {name: hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest() for name, data in files.items()}
        if action == "tree":
            return self.reply([{"type": "file", "path": n, "size": len(files[n]), "oid": oids[n]} for n in files])
        if action != "resolve":
            return self.reply({"id": repository, "sha": commit, "siblings": [{"rfilename": name} for name in files]})
        if path not in files:
            return self.reply({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        self.server.downloads.append(path)
        return self.reply(files[path], X_Repo_Commit=commit, ETag=f'"{oids[path]}"')

    do_HEAD = do_GET
