import io
import os
import socket
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
import torch
from gradio_client import Client, handle_file
from PIL import Image
from playwright.sync_api import expect

from i2i_zoo import Translator
from i2i_zoo.data.arrays import rescale_values
from i2i_zoo.data.images import write_image
from i2i_zoo.inference.demo import find_held_out_images, launch_demo
from i2i_zoo.models import ITTRGenerator
from tests.browser import open_page, requires_browser
from tests.helpers import make_test_image, perturb_weights

MODEL_NAME = "<i>run</i> ${1 + 1} {{value}} & *best*"


@pytest.fixture
def demo_server(council_run, monkeypatch, tmp_path):
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(tmp_path / "gradio"))
    monkeypatch.setenv("GRADIO_SERVER_NAME", "127.0.0.2")
    make_test_image(40, 30).save("a.png")
    example_paths = [Path(name) for name in ("first.png", "damaged.png", "second.tif")]
    make_test_image(32, 36, seed=1).save("first.png")
    Path("damaged.png").write_text("not an image")
    make_test_image(32, 36, seed=2).save("second.tif")
    page = launch_demo(translator := Translator.from_checkpoint(council_run), None, MODEL_NAME, example_paths)
    yield page.local_url, translator
    page.close()


def assert_output_shown(page, expected, previous_url=None):
    """Wait for a translation other than `previous_url`, compare it with `expected`, and return its URL."""
    # The slider's download link is its second image, the translation.
    image_url = page.locator(f'#translation a[download]:not([href="{previous_url}"])').get_attribute("href")
    assert np.array_equal(Image.open(io.BytesIO(page.request.get(image_url).body())), expected)
    expect(page.locator("#translation img").last).to_have_attribute("src", image_url)
    return image_url


def test_the_server_translates_as_the_translator_does(demo_server):
    url, translator = demo_server
    assert urlsplit(url).hostname == "127.0.0.1"
    (source, output), mask = Client(url, verbose=False, analytics_enabled=False).predict(
        handle_file("a.png"), 2, 7, None, None, api_name="/translate"
    )
    assert np.array_equal(Image.open(source), Image.open("a.png"))
    assert np.array_equal(Image.open(output), translator("a.png", 7, 2))
    assert np.array_equal(Image.open(mask), translator.mask("a.png", 7, 2))


@pytest.mark.slow
@requires_browser
def test_the_page_follows_the_example_image_member_and_seed_and_requests_no_other_host(demo_server):
    url, translator = demo_server
    with open_page(url, url) as page:
        image_url = assert_output_shown(page, translator("first.png", 0, 0))
        expect(page.locator("p b")).to_have_text(MODEL_NAME)
        expect(page.locator("#examples img")).to_have_count(2)
        page.locator("#examples img").last.click()
        image_url = assert_output_shown(page, translator("second.tif", 0, 0), image_url)
        page.locator("#input").get_by_label("Remove Image").click()
        page.locator("#input input[type=file]").set_input_files("a.png")
        image_url = assert_output_shown(page, translator("a.png", 0, 0), image_url)
        page.get_by_label("2", exact=True).check()
        image_url = assert_output_shown(page, translator("a.png", 0, 2), image_url)
        page.get_by_label("Seed").fill("5")
        assert_output_shown(page, translator("a.png", 5, 2), image_url)
        assert page.get_by_text("Focus mask").is_visible()


@pytest.mark.slow
@requires_browser
def test_the_page_follows_the_target_domain_and_the_style_image(monkeypatch, tmp_path):
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(tmp_path / "gradio"))
    make_test_image(40, 30).save("a.png")
    make_test_image(32, 32, seed=1).save("style.png")
    generator = perturb_weights(ITTRGenerator(width=4, num_blocks=1, noise_dim=3, style_dim=3, num_domains=3))
    encoder = torch.nn.Sequential(torch.nn.Conv2d(3, 3, 1), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    generator.default_domain = 1
    translator = Translator(generator, domain_names=["day", "night", MODEL_NAME], style_encoders=[encoder])
    app = launch_demo(translator, example_paths=[Path("a.png")])
    with open_page(app.local_url, app.local_url) as page:
        image_url = assert_output_shown(page, translator("a.png", to="night"))
        page.get_by_label("Target domain").click()
        page.get_by_role("option").filter(has_text=MODEL_NAME).click()
        image_url = assert_output_shown(page, translator("a.png", to=MODEL_NAME), image_url)
        page.locator("#style input[type=file]").set_input_files("style.png")
        assert_output_shown(page, translator("a.png", to=MODEL_NAME, style="style.png"), image_url)
    app.close()


def test_the_default_examples_are_the_held_out_inputs_of_the_run(trained_run, data_root, run_cli):
    for direction, directory in (("AtoB", "testA"), ("BtoA", "testB")):
        assert find_held_out_images(trained_run / "best.pth", direction) == sorted((data_root / directory).iterdir())
    assert find_held_out_images(trained_run / "best.pth", to="A") == sorted((data_root / "testB").iterdir())
    run_cli("export", trained_run, "model.safetensors")
    assert find_held_out_images(Path("model.safetensors")) == []


def test_the_server_starts_behind_a_proxy_and_shows_12_bits_at_full_brightness(monkeypatch, tmp_path):
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(tmp_path / "gradio"))
    gray = np.array(make_test_image(40, 30))[..., :1]
    write_image(rescale_values(gray, 4095 / 255), Path("a.png"))
    identity = ITTRGenerator(in_channels=1, out_channels=1, width=2, num_blocks=1, input_skip=True)
    # A proxy that refuses every connection: the socket is bound, and does not listen.
    with socket.socket() as proxy, monkeypatch.context() as patch:
        proxy.bind(("127.0.0.1", 0))
        for name in ("no_proxy", "NO_PROXY"):
            patch.delenv(name, raising=False)
        patch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        page = launch_demo(Translator(identity, white_level=4095))
        assert "no_proxy" not in os.environ
    client = Client(page.local_url, verbose=False, analytics_enabled=False)
    (_, output), _ = client.predict(handle_file("a.png"), 0, 0, None, None, api_name="/translate")
    page.close()
    assert np.array_equal(Image.open(output), gray[..., 0])
