"""The parts of the Hugging Face hub that a download uses, on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c" * 40


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}  # id -> file name -> bytes
        self.gated = set()
        self.damages_files = False
        self.requests = []  # (method, path, Range)
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def publish(self, repository, folder):
        files = (path for path in folder.rglob("*") if path.is_file())
        self.repositories[repository] = {str(p.relative_to(folder)): p.read_bytes() for p in files}

    def close(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients hang up on purpose."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append((self.command, path, self.headers["Range"]))
        parts = path.removeprefix("/api/models").strip("/").split("/")
        repository = "/".join(parts[:2])
        files = hub.repositories.get(repository)
        if files is None:
            self._reply(401, b"", {"X-Error-Code": "RepoNotFound"})
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            listing = {"id": repository, "sha": COMMIT, "siblings": siblings}
            self._reply(200, json.dumps(listing).encode(), {})
        elif repository in hub.gated:
            self._reply(403, b"", {"X-Error-Code": "GatedRepo"})
        elif (data := files.get("/".join(parts[4:]))) is None:
            self._reply(404, b"", {"X-Error-Code": "EntryNotFound"})
        else:
            self._send_file(data)

    do_HEAD = do_GET

    def _send_file(self, data):
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").rstrip("-"))
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        body = data[::-1] if self.server.damages_files else data
        self._reply(206 if start else 200, body[start:], headers)

    def _reply(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass
