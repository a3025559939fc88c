import http.server
import json
import threading
import zipfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import torch
from huggingface_hub import constants

from i2i_zoo import Translator
from i2i_zoo.engine import runs
from i2i_zoo.errors import UserError
from i2i_zoo.inference.export import export_archive, export_onnx, read_archive_input_digest, read_onnx_input_digest
from i2i_zoo.models import Condition, CycleGANGenerator, ITTRGenerator, ResNetGenerator, UNetGenerator
from i2i_zoo.utils.overwriting import compute_digest
from tests.helpers import METHODS, SMALL_GUIDE, load_checkpoint_weights, make_test_image, perturb_weights, train_small


def assert_same_outputs(path, generator):
    """Compare the two runtimes at sizes that the export has neither traced nor checked."""
    session = onnxruntime.InferenceSession(path)
    assert session.get_inputs()[0].shape == ["batch", generator.in_channels, "height", "width"]
    for shape in [(1, 1, 1), (1, 7, 6), (4, 9, 200), (2, 196, 36)]:
        image = torch.rand(shape[0], generator.in_channels, *shape[1:]) * 2 - 1
        inputs = [image, generator.draw_noise(image)]
        outputs = session.run(
            None, {each.name: x.numpy() for each, x in zip(session.get_inputs(), inputs, strict=False)}
        )
        expected = [x.detach() for x in generator.translate(*inputs)[:2] if x is not None]
        assert [x.shape for x in outputs] == [x.shape for x in expected]
        # A single pixel is padded to a flat image, of which instance norm leaves only rounding errors.
        if shape != (1, 1, 1):
            torch.testing.assert_close([torch.from_numpy(x) for x in outputs], expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("generator_class", "kwargs"),
    [
        (ITTRGenerator, {}),
        (ResNetGenerator, dict(input_skip=True, in_channels=1)),
        (CycleGANGenerator, dict(input_skip="gated")),
    ],
)
def test_onnx_takes_any_batch_and_size(generator_class, kwargs):
    generator = generator_class(width=4, num_blocks=1, init="kaiming", **kwargs).eval()
    perturb_weights(generator.to_image, 0.05)
    assert export_onnx(generator, Path("model.onnx")) < 1e-3
    assert_same_outputs("model.onnx", generator)
    assert b"i2i_zoo/" not in Path("model.onnx").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("encoder", ["test_resnet", "test_vit"])
def test_a_unet_on_a_timm_encoder_exports(encoder):
    generator = UNetGenerator(encoder, encoder_pretrained=False, num_layers=2, width=4, init="kaiming").eval()
    assert export_onnx(generator, Path("model.onnx")) < 1e-3
    assert_same_outputs("model.onnx", generator)


@pytest.mark.slow
def test_a_guided_generator_exports():
    generator = ITTRGenerator(width=4, num_blocks=1, guide=SMALL_GUIDE, init="kaiming").eval()
    assert export_onnx(generator, Path("model.onnx")) < 1e-3
    assert_same_outputs("model.onnx", generator)


@pytest.mark.slow
def test_a_unet_exports_with_its_style_and_domain():
    generator = UNetGenerator(num_layers=2, width=4, style_dim=2, num_domains=3, init="kaiming").eval()
    export_onnx(generator, Path("model.onnx"))
    image, style, domain = torch.rand(2, 3, 9, 14), torch.randn(2, 2), torch.tensor([2, 1])
    inputs = dict(image=image.numpy(), noise=style.numpy(), domain=torch.eye(3)[domain].numpy())
    (output,) = onnxruntime.InferenceSession("model.onnx").run(None, inputs)
    expected = generator.translate(image, condition=Condition(style, domain)).image.detach()
    np.testing.assert_allclose(output, expected, atol=1e-4)


@pytest.mark.slow
def test_an_archive_takes_any_batch_and_size_and_holds_only_torchs_operators():
    generator = ITTRGenerator(width=4, num_blocks=1, noise_dim=2, focus=dict(type="FocusHead"), init="kaiming").eval()
    assert export_archive(generator, Path("model.pt2")) < 1e-3
    program = torch.export.load("model.pt2")
    for shape in [(1, 7, 6), (4, 9, 200), (2, 196, 36)]:
        image, noise = torch.rand(shape[0], 3, *shape[1:]) * 2 - 1, torch.randn(shape[0], 2)
        expected = generator.translate(image, noise)[:2]
        torch.testing.assert_close(program.module()(image, noise), expected, atol=2e-3, rtol=0)
    assert {getattr(node.target, "namespace", "aten") for node in program.graph.nodes} == {"aten", "higher_order"}
    with zipfile.ZipFile("model.pt2") as archive:
        assert not any(b"i2i_zoo/" in archive.read(name) for name in archive.namelist())


@pytest.mark.slow
def test_an_archive_replaces_only_an_export_of_the_same_checkpoint(
    run_cli, run_cli_expect_error, trained_run, council_run
):
    run_cli("export", council_run, "model.pt2")
    extra_files = {"i2i_zoo.json": ""}
    torch.export.load("model.pt2", extra_files=extra_files)
    meta = json.loads(extra_files["i2i_zoo.json"])
    assert (meta["inputs"], meta["images"]["size"]) == (["image", "noise"], 16)
    assert read_archive_input_digest(Path("model.pt2")) == compute_digest([council_run / "iter_3.pth"])
    assert "another input" in run_cli_expect_error("export", trained_run, "model.pt2")
    Path("notes.pt2").write_text("notes")
    assert "not marked" in run_cli_expect_error("export", trained_run, "notes.pt2")


@pytest.mark.slow
def test_a_council_member_exports_with_its_noise_and_masks(run_cli, council_run):
    assert "within" in run_cli("export", council_run, "member.onnx", "--member", 2)
    assert_same_outputs("member.onnx", Translator.from_checkpoint(council_run).members[2])
    meta = json.loads(onnxruntime.InferenceSession("member.onnx").get_modelmeta().custom_metadata_map["i2i_zoo"])
    assert (meta["images"]["resize"], meta["images"]["size"]) == ("short_side", 16)
    assert read_onnx_input_digest(Path("member.onnx")) == compute_digest([council_run / "iter_3.pth"])


@pytest.mark.parametrize("export_fn", [export_onnx, export_archive])
def test_a_model_whose_export_differs_is_not_written(export_fn):
    class NegatedOnExport(torch.nn.Module):
        def __init__(self, dim):
            super().__init__()

        def forward(self, x):
            return -x if torch.compiler.is_exporting() else x

    with pytest.raises(UserError, match="from PyTorch's"):
        export_fn(CycleGANGenerator(width=2, num_blocks=1, block=dict(type=NegatedOnExport)), Path("model.onnx"))
    assert not list(Path().iterdir())


def test_safetensors_contain_only_the_averaged_weights_and_serve_as_a_checkpoint(
    run_cli, run_cli_expect_error, tiny_config, trained_run, data_root
):
    run_cli("export", trained_run, "model.safetensors")
    averages = {
        name.replace("_ema", ""): x for name, x in load_checkpoint_weights(trained_run).items() if "_ema" in name
    }
    torch.testing.assert_close(safetensors.torch.load_file("model.safetensors"), averages)
    assert bytes(data_root.parent) not in Path("model.safetensors").read_bytes()
    image = make_test_image(40, 30)
    assert Translator.from_checkpoint("model.safetensors")(image) == Translator.from_checkpoint(trained_run)(image)
    assert runs.test(tiny_config, "model.safetensors") == runs.test(tiny_config, trained_run, dict(work_dir="scored"))
    assert "would overwrite" in run_cli_expect_error("export", "model.safetensors", "model.safetensors")
    assert "must end in" in run_cli_expect_error("export", trained_run, "model.pt")
    Path("cut.safetensors").write_bytes(Path("model.safetensors").read_bytes()[:-9])
    assert "cut.safetensors" in run_cli_expect_error("translate", "cut.safetensors", data_root / "testA", "out")


def test_safetensors_of_a_council_one_member_or_one_direction(run_cli, council_run, data_root):
    image = make_test_image(20, 30)
    train_small(METHODS["cyclegan"], data_root, **{"model.channels": [1, 3], "model.identity_loss": None})
    for source, choice in [(council_run, {}), (council_run, dict(member=2)), ("run", dict(direction="BtoA"))]:
        run_cli(
            "export", source, "model.safetensors", "--overwrite", *(f"--{key}={value}" for key, value in choice.items())
        )
        expected = Translator.from_checkpoint(source, **choice)(image, seed=1)
        assert Translator.from_checkpoint("model.safetensors")(image, seed=1) == expected


def test_a_checkpoint_opens_from_a_hub_repository(
    run_cli, run_cli_expect_error, trained_run, data_root, monkeypatch, tmp_path
):
    run_cli("export", trained_run, "model.safetensors")
    data = Path("model.safetensors").read_bytes()

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            exists = self.path == "/owner/name/resolve/main/model.safetensors"
            self.send_response(200 if exists else 404)
            for key, value in {"ETag": '"1"', "X-Repo-Commit": "a" * 40, "Content-Length": len(data) * exists}.items():
                self.send_header(key, value)
            self.end_headers()
            return exists

        def do_GET(self):
            self.wfile.write(data * self.do_HEAD())

        def log_message(self, *args):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        for name, value in dict(
            ENDPOINT=endpoint,
            HF_HUB_CACHE=str(tmp_path),
            HF_HUB_DISABLE_TELEMETRY=True,
            HF_HUB_OFFLINE=False,
            HF_HUB_ETAG_TIMEOUT=60,
        ).items():
            monkeypatch.setattr(constants, name, value)
        translator = Translator.from_checkpoint("hf://owner/name")
        assert "Cannot fetch 'hf://owner/other'" in run_cli_expect_error(
            "translate", "hf://owner/other", data_root / "testA", "out"
        )
        server.shutdown()
    assert np.array_equal(
        translator(make_test_image(9, 9)), Translator.from_checkpoint(trained_run)(make_test_image(9, 9))
    )
