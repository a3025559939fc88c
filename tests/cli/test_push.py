"""The command `push`, against a stand-in for the hub on the loopback interface."""

import base64
import hashlib
import json
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import ModelCard, constants

from i2i_zoo import Translator
from i2i_zoo.checkpoint.format import read_checkpoint
from tests.helpers import make_test_image

URL, TOKEN = "hf://owner/name", "stand-in-token"


class HubHandler(BaseHTTPRequestHandler):
    """Serves the repository owner/name. As on the hub, weights are uploaded through Git LFS."""

    def handle_request(self):
        hub, path = self.server, self.path.partition("?")[0]
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.command == "PUT":
            hub.blobs[hashlib.sha256(body).hexdigest()] = body
            return self.send_json({})
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.send_json(dict(error="Invalid credentials"), 401)
        if path == "/api/repos/create":
            is_new = hub.visibility is None
            hub.visibility = hub.visibility or json.loads(body).get("visibility", "public")
            return self.send_json(dict(url=f"{hub.url}/owner/name"), 200 if is_new else 409)
        if path == "/api/models/owner/name":
            siblings = [dict(rfilename=name) for name in hub.files]
            return self.send_json(
                dict(id="owner/name", sha=hub.sha, private=hub.visibility == "private", siblings=siblings)
            )
        if "/preupload/" in path:
            modes = {"README.md": "regular", "model.safetensors": "lfs"}
            files = [dict(path=name, uploadMode=mode, shouldIgnore=False) for name, mode in modes.items()]
            return self.send_json(dict(files=files))
        if path.endswith("/lfs/objects/batch"):
            actions = dict(upload=dict(href=f"{hub.url}/blob"))
            return self.send_json(dict(objects=[each | dict(actions=actions) for each in json.loads(body)["objects"]]))
        if "/commit/" in path:
            header, *entries = (json.loads(line)["value"] for line in body.splitlines())
            assert header["parentCommit"] == hub.sha
            for entry in entries:
                hub.files[entry["path"]] = (
                    hub.blobs[entry["oid"]] if "oid" in entry else base64.b64decode(entry["content"])
                )
            hub.sha = hashlib.sha1(hub.sha.encode()).hexdigest()
            return self.send_json(dict(commitUrl=f"{hub.url}/owner/name/commit/{hub.sha}", commitOid=hub.sha))
        if "/resolve/" in path:
            return self.send_content(hub.files[path.rpartition("/")[2]])
        return self.send_json({}, 200 if path == "/api/validate-yaml" else 404)

    do_GET = do_HEAD = do_POST = do_PUT = handle_request

    def send_json(self, value, status=200):
        self.send_content(json.dumps(value).encode(), status)

    def send_content(self, content, status=200):
        self.send_response(status)
        headers = {
            "Content-Length": len(content),
            "ETag": hashlib.sha1(content).hexdigest(),
            "X-Repo-Commit": self.server.sha,
        }
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content * (self.command != "HEAD"))

    def log_message(self, *args):
        pass


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    """The stand-in. The client has its token and a temporary cache, and can resolve no other address."""
    server = HTTPServer(("127.0.0.1", 0), HubHandler)
    server.url, server.sha = f"http://127.0.0.1:{server.server_port}", "0" * 40
    server.files, server.blobs, server.visibility = {}, {}, None
    values = dict(
        ENDPOINT=server.url,
        HUGGINGFACE_CO_URL_TEMPLATE=server.url + "/{repo_id}/resolve/{revision}/{filename}",
        HF_HUB_CACHE=str(tmp_path / "cache"),
        HF_TOKEN_PATH=str(tmp_path / "token"),
        HF_HUB_DISABLE_XET=True,
        HF_HUB_DISABLE_TELEMETRY=True,
        HF_HUB_OFFLINE=False,
        HF_HUB_ETAG_TIMEOUT=60,
    )
    for name, value in values.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    getaddrinfo = socket.getaddrinfo

    def resolve_stand_in(host, port, *args, **kwargs):
        assert (host, port) == server.server_address
        return getaddrinfo(host, port, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_stand_in)
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.shutdown()
    server.server_close()


def test_a_pushed_model_translates_as_its_checkpoint_and_reveals_no_path(run_cli, hub, trained_run, data_root):
    assert "private" in run_cli("push", trained_run, URL, "--license", "mit") and hub.visibility == "private"
    image = make_test_image(20, 16)
    np.testing.assert_array_equal(*(Translator.from_checkpoint(source)(image) for source in (URL, trained_run)))
    card = ModelCard(hub.files["README.md"].decode())
    assert (card.data.pipeline_tag, card.data.license) == ("image-to-image", "mit")
    score = read_checkpoint(trained_run / "best.pth")["meta"]["scores"]["swd"]
    assert all(text in card.text for text in (URL, "ITTRGenerator", "resized to 16x16", f"{score:#.4g}"))
    assert not any(bytes(data_root.parent) in content for content in hub.files.values())


def test_push_replaces_only_its_own_upload(run_cli, run_cli_expect_error, hub, trained_run, council_run):
    hub.files["notes.txt"] = b"kept"
    run_cli("push", trained_run, URL, "--public")
    run_cli("push", trained_run, URL)
    before = dict(hub.files)
    assert "--overwrite" in run_cli_expect_error("push", council_run, URL) and hub.files == before
    assert "public" in run_cli("push", council_run, URL, "--overwrite", "--member", 1)
    assert hub.files["model.safetensors"] != before["model.safetensors"] and hub.files["notes.txt"] == b"kept"
    assert b"## Scores" not in hub.files["README.md"]
    del hub.files["README.md"]
    assert "--overwrite" in run_cli_expect_error("push", council_run, URL)


def test_the_card_keeps_text_as_text_and_has_only_this_checkpoints_scores(run_cli, hub, trained_run):
    shutil.copytree(trained_run, "run")
    checkpoint = read_checkpoint(Path("run/iter_4.pth"))
    checkpoint["meta"] |= dict(iter=5, config_name="<b>[x](y)|\n# z")
    torch.save(checkpoint, "run/iter_5.pth")
    card = run_cli("push", "run", URL, "--dry-run", "--license", "a\ntags: [b]")
    assert r"\<b\>\[x\](y)\| # z" in card and "## Scores" not in card
    assert ModelCard(card).data.tags == ["gan"] and hub.visibility is None


@pytest.mark.parametrize(
    "url", ["owner/name", "hf://name", "hf://owner/name/file", "hf://owner/a`b", "hf://datasets/a/b"]
)
def test_an_invalid_repository_is_refused(run_cli_expect_error, trained_run, url):
    assert "must be hf://OWNER/NAME" in run_cli_expect_error("push", trained_run, url)


def test_a_missing_or_invalid_token_is_reported(run_cli_expect_error, hub, trained_run, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "invalid")
    assert "401" in run_cli_expect_error("push", trained_run, URL)
    monkeypatch.delenv("HF_TOKEN")
    assert "hf auth login" in run_cli_expect_error("push", trained_run, URL)
    assert not hub.files
