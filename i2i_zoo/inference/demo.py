"""A local web page for trying a model."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from html import escape
from pathlib import Path
from typing import Any

import numpy as np

from i2i_zoo.checkpoint.format import read_checkpoint
from i2i_zoo.data.domains import resolve_directory
from i2i_zoo.data.file_discovery import find_images
from i2i_zoo.data.images import Plane, open_raster
from i2i_zoo.data.images.values import is_picture_domain
from i2i_zoo.errors import UserError, import_extra
from i2i_zoo.evaluation.reports import select_evenly_spaced
from i2i_zoo.inference.containers import convert_for_display, convert_input_for_display
from i2i_zoo.inference.translator import Translator

EXAMPLE_COUNT = 8
_BROWSER_SUFFIXES = ".jpg", ".jpeg", ".png", ".webp"
_IMAGE_HEIGHT = 420
# Gradio does not enlarge a small image. The height of the slider includes its two 1 px borders.
_CSS = f"""
.image-frame, .image-frame img {{ width: 100% !important; object-fit: contain !important; }}
#translation img {{ min-height: {_IMAGE_HEIGHT - 2}px !important; }}
"""


def find_held_out_images(checkpoint: Path, direction: str | None = None, to: str | None = None) -> list[Path]:
    """Return the held-out inputs of the run that wrote `checkpoint`, for `direction` or the target domain `to`.

    The list is empty if the checkpoint has no config, or if its directories no longer exist.
    """
    meta = read_checkpoint(checkpoint)["meta"]
    config = meta.get("config", {})
    if not (dataset := (config.get("val_dataloader") or {}).get("dataset")):
        return []
    is_reversed = direction == "BtoA" or to == meta["blueprint"].get("domains", ["A"])[0]
    source = dataset.get("target", "testB") if is_reversed else dataset.get("source", "testA")
    data_root, paths = dataset.get("data_root", config.get("data_root", ".")), []
    for directory in filter(None, dataset.get("directories", [source])):
        with suppress(UserError, OSError):
            paths += find_images(resolve_directory(data_root, directory))
    return paths


def launch_demo(
    translator: Translator, port: int | None = None, model_name: str | None = None, example_paths: Sequence[Path] = ()
) -> Any:
    """Serve `translator` on the loopback interface, in the background.

    Args:
        translator: The model.
        port: The TCP port. None selects the first free one from 7860.
        model_name: Shown below the title.
        example_paths: Images, of which `EXAMPLE_COUNT` evenly spaced ones are offered. The page opens with the first.

    Returns:
        The Gradio app, which has `local_url`, `block_thread` and `close`.
    """
    gradio = import_extra("gradio", "demo")
    generator, member_count = translator.members[0], len(translator.members)
    examples = list(_read_examples(example_paths, translator))

    def translate(
        path: str | None, member: int, seed: int | None, to: str | None, style_path: str | None
    ) -> tuple[Any, Any]:
        if path is None:
            return None, None
        arguments = seed or 0, member, to, style_path
        try:
            previews = translator.create_previews(
                open_raster(Path(path), generator.in_channels).read_single_plane(), *arguments
            )
            if generator.focus is None:
                return previews, None
            return previews, convert_for_display(Plane(np.atleast_3d(translator.mask(path, *arguments))))
        except UserError as error:
            # Gradio shows a message as HTML, and this one names the user's file.
            raise gradio.Error(escape(str(error)), print_exception=False) from None

    create_image = partial(gradio.Image, height=_IMAGE_HEIGHT, format="png", buttons=["download", "fullscreen"])
    # With `image_mode=None` the file reaches `open_raster` unchanged, as in the `translate` command.
    create_upload = partial(create_image, type="filepath", image_mode=None, sources=["upload", "clipboard"])
    with gradio.Blocks(title="i2i_zoo demo", analytics_enabled=False, delete_cache=(3600, 3600)) as page:
        gradio.HTML(_render_header(translator, model_name), padding=False)
        with gradio.Row():
            source = create_upload(examples[0] if examples else None, label="Input", elem_id="input")
            style = create_upload(label="Style (optional)", elem_id="style", visible=bool(translator.style_encoders))
            comparison = gradio.ImageSlider(
                label="Before | after", elem_id="translation", format="png", height=_IMAGE_HEIGHT, interactive=False
            )
            mask = create_image(label="Focus mask", interactive=False, visible=generator.focus is not None)
        with gradio.Row():
            names = list(translator.domain_names)
            to = gradio.Dropdown(names, value=translator.target_name, label="Target domain", visible=bool(names))
            member = gradio.Radio(list(range(member_count)), value=0, label="Member", visible=member_count > 1)
            seed = gradio.Number(0, label="Seed", precision=0, minimum=0, visible=generator.noise_dim > 0)
        if examples:
            gradio.Examples(examples, source, cache_examples=False, elem_id="examples")
        inputs = [source, member, seed, to, style]
        triggers = [page.load, *(each.change for each in inputs)]
        gradio.on(triggers, translate, inputs, [comparison, mask], trigger_mode="always_last")
    # The default theme would fetch its fonts from the web.
    theme = gradio.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"])
    options = dict(share=False, ssr_mode=False, quiet=True, prevent_thread_lock=True, max_file_size="500mb")
    with _connect_without_proxy():
        page.launch(
            server_name="127.0.0.1",
            server_port=port,
            theme=theme,
            css=_CSS,
            footer_links=[],
            **options,
        )
    return page


def _read_examples(paths: Sequence[Path], translator: Translator) -> Iterator[Any]:
    """Yield each selected readable picture as its path or, if browsers cannot decode its format, as a PIL image."""
    source = translator.specs[0]
    # A rendering of measurements, or of more bands, would not be a valid input.
    if not is_picture_domain(source):
        return
    for index in select_evenly_spaced(EXAMPLE_COUNT, len(paths)):
        with suppress(UserError):
            plane = open_raster(paths[index], source.channels).read_single_plane()
            if paths[index].suffix.lower() in _BROWSER_SUFFIXES:
                yield str(paths[index])
            else:
                yield convert_input_for_display(plane, source)


def _render_header(translator: Translator, model_name: str | None) -> str:
    generator = translator.members[0]
    parameter_count = sum(parameter.numel() for parameter in generator.parameters())
    description = f"{type(generator).__name__} with {parameter_count:,} parameters"
    name = "" if model_name is None else f"<b>{escape(model_name)}</b>: "
    return f"<h1>Image-to-image translation</h1><p>{name}{escape(description)}</p>"


@contextmanager
def _connect_without_proxy() -> Iterator[None]:
    """Gradio starts by requesting its own loopback URL, which httpx would send to the environment's proxy."""
    previous = os.environ.get("no_proxy")
    os.environ["no_proxy"] = "*"
    try:
        yield
    finally:
        del os.environ["no_proxy"]
        os.environ.update({} if previous is None else dict(no_proxy=previous))
