"""Downloads from an unreliable server on loopback."""

import hashlib
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants

from i2i_zoo.checkpoint import hub
from i2i_zoo.data.public import layout
from i2i_zoo.errors import UserError
from i2i_zoo.utils import downloads
from i2i_zoo.utils.downloads import DownloadError, download_file

CONTENT = random.Random(0).randbytes(10_000)


class Handler(BaseHTTPRequestHandler):
    """Each GET takes the next of the server's `faults`: a status, "close" or "stall" after 1,000 bytes, or None."""

    def send_headers(self, status, length):
        self.send_response(status)
        self.send_header("Content-Length", str(length))
        self.send_header("ETag", self.server.get_etag())
        self.send_header("X-Repo-Commit", "0" * 40)
        self.end_headers()

    def do_HEAD(self):
        self.server.paths.append(self.path)
        self.send_headers(200, len(self.server.content))

    def do_GET(self):
        server = self.server
        fault = server.faults.pop(0) if server.faults else None
        is_resumed = server.supports_ranges and self.headers["If-Range"] == server.get_etag()
        server.offsets.append(offset := int(self.headers["Range"][6:-1]) if is_resumed else 0)
        if isinstance(fault, int) or offset >= len(server.content):
            return self.send_error(fault or 416)
        body = server.content[offset:]
        self.send_headers(206 if is_resumed else 200, len(body))
        self.wfile.write(body[:1000] if fault else body)
        if fault == "stall":
            # Blocks until the client disconnects.
            self.rfile.read(1)

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(downloads, "RETRY_DELAYS_SECONDS", (0, 0))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.content, server.supports_ranges, server.faults, server.offsets, server.paths = CONTENT, True, [], [], []
        server.get_etag = lambda: f'"{hashlib.sha256(server.content).hexdigest()}"'
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("faults", "supports_ranges", "offsets"),
    [
        (["close"] * 4, True, [0, 1000, 2000, 3000, 4000]),
        ([503, 429, "close", 500], True, [0, 0, 0, 1000, 1000]),
        (["close", "close"], False, [0, 0, 0]),
    ],
)
def test_a_download_is_retried_and_resumed(server, faults, supports_ranges, offsets):
    server.faults, server.supports_ranges = list(faults), supports_ranges
    download_file(server.url, Path("file"), hashlib.sha256(CONTENT).hexdigest()[:8])
    assert Path("file").read_bytes() == CONTENT and server.offsets == offsets


def test_a_stalled_download_times_out_and_resumes(server, monkeypatch):
    monkeypatch.setattr(downloads, "TIMEOUT_SECONDS", 0.3)
    server.faults = ["stall"]
    download_file(server.url, Path("file"))
    assert Path("file").read_bytes() == CONTENT and server.offsets[-1] == 1000


@pytest.mark.parametrize(("faults", "request_count"), [([404], 1), ([503] * 9, 3), (["close"] * 9, 3)])
def test_retries_are_bounded(server, faults, request_count):
    server.faults, server.supports_ranges = list(faults), False
    with pytest.raises(DownloadError, match=server.url):
        download_file(server.url, Path("file"))
    assert len(server.offsets) == request_count and not Path("file").exists()


@pytest.mark.parametrize(("content", "offset"), [(CONTENT, 1000), (CONTENT[::-1], 0)], ids=["unchanged", "changed"])
def test_a_later_call_resumes_only_an_unchanged_file(server, content, offset):
    server.faults = ["close", 404]
    with pytest.raises(DownloadError):
        download_file(server.url, Path("file"))
    server.content = content
    download_file(server.url, Path("file"))
    assert Path("file").read_bytes() == content and server.offsets[-1] == offset


def test_concurrent_callers_share_one_download(server):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(download_file, [server.url] * 3, [Path("file")] * 3))
    assert Path("file").read_bytes() == CONTENT and server.offsets == [0]


def test_prepare_keeps_an_interrupted_download(server):
    server.faults = ["close", 404]
    for message in ("again to resume", "not a zip file"):
        with pytest.raises(UserError, match=message):
            layout.prepare_dataset("maps", Path("data"), [server.url])
    assert server.offsets == [0, 1000, 1000]


@pytest.mark.parametrize(
    ("suffix", "expected"),
    [
        ("@refs/pr/1", "refs%2Fpr%2F1/model.safetensors"),
        ("@refs/pr/12/runs/best.pth", "refs%2Fpr%2F12/runs/best.pth"),
        ("@feature%2Fwide", "feature%2Fwide/model.safetensors"),
        ("@v1/best.pth", "v1/best.pth"),
    ],
)
def test_a_hub_revision_may_contain_slashes(server, monkeypatch, tmp_path, suffix, expected):
    hub_constants = dict(
        ENDPOINT=server.url, HF_HUB_CACHE=str(tmp_path), HF_HUB_DISABLE_TELEMETRY=True, HF_HUB_OFFLINE=False
    )
    hub_constants["HUGGINGFACE_CO_URL_TEMPLATE"] = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    hub_constants["HF_HUB_ETAG_TIMEOUT"] = constants.DEFAULT_ETAG_TIMEOUT
    for name, value in hub_constants.items():
        monkeypatch.setattr(constants, name, value)
    assert hub.download_checkpoint(f"hf://owner/name{suffix}").read_bytes() == CONTENT
    assert server.paths[0] == f"/owner/name/resolve/{expected}"
