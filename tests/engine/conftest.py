import shutil
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants


@pytest.fixture
def serve_hub(monkeypatch):
    """Starts a stand-in for the hub. `answer` takes the path that was asked for, and gives a status and headers."""

    def serve(answer):
        class Hub(BaseHTTPRequestHandler):
            def do_HEAD(self):
                status, headers = answer(self.path)
                self.send_response(status)
                for name, value in headers.items():
                    self.send_header(name, value)
                self.end_headers()

            do_GET = do_HEAD

        server = stack.enter_context(HTTPServer(("127.0.0.1", 0), Hub))
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        stack.callback(server.shutdown)
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )

    with ExitStack() as stack:
        yield serve


@pytest.fixture
def downloaded_commit(tiny_folder, tmp_path, monkeypatch):
    """Puts the tiny model into the hub's local cache as owner/model, and gives its commit."""
    commit = "0" * 40
    repository = tmp_path / "hub" / "models--owner--model"
    shutil.copytree(tiny_folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    return commit
