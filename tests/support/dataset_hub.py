"""A stand-in for the hub, with one dataset in two commits."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

OLD, NEW = "a" * 40, "b" * 40


class Hub(BaseHTTPRequestHandler):
    """As much of the hub as `datasets` needs for org/sums, whose one row names its commit."""

    def do_GET(self):
        path = urlsplit(self.path).path
        commit = OLD if OLD in path else NEW if NEW in path else self.server.main
        files = {
            "README.md": "---\nconfigs:\n- {config_name: easy, data_files: train.jsonl}\n"
            "- {config_name: hard, data_files: none.jsonl}\n---\n",
            "train.jsonl": json.dumps({"prompt": commit}),
        }
        listing = [
            {"type": "file", "path": name, "size": len(text), "oid": commit} for name, text in files.items()
        ]
        if "org/sums" not in path:
            body = None
        elif "/resolve/" in path:
            body = files.get(path.rpartition("/")[2])
        elif "/tree/" in path or "/paths-info/" in path:
            body = json.dumps(listing)
        else:
            body = json.dumps(
                {"id": "org/sums", "sha": commit, "siblings": [{"rfilename": n} for n in files]}
            )
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(200 if body else 404)
        missing = "EntryNotFound" if "org/sums" in path else "RepoNotFound"
        headers = {"ETag": f'"{commit}{len(body)}"'} if body else {"X-Error-Code": missing}
        for name, value in {**headers, "X-Repo-Commit": commit, "Content-Length": len(body or "")}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write((body or "").encode())

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass


def serve(home):
    """For a new process, since the libraries read their settings when they are imported."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    for name in [name for name in os.environ if name.startswith("HF_")]:
        del os.environ[name]
    os.environ.update(HF_ENDPOINT=f"http://127.0.0.1:{server.server_port}", HF_HOME=home)
    os.environ.update(HF_UPDATE_DOWNLOAD_COUNTS="0", HF_HUB_DISABLE_TELEMETRY="1")  # these go elsewhere
    import datasets

    datasets.config.USE_PARQUET_EXPORT = False  # as does this
    return server
