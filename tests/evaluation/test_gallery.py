import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from playwright.sync_api import expect

from i2i_zoo.evaluation.gallery import PAGE_SIZE, REAL_TARGET_COUNT, GalleryEntry, GalleryWriter
from tests.browser import open_page, requires_browser

MARKUP = '<b>"é" {{ 1 }} #1 & 50%'


def make_pixels(channels=3):
    return torch.randint(0, 200, (channels, 9, 14), dtype=torch.uint8)


def write_gallery(names, columns, real_targets=(), title="title", score_rows={}, protocol={}):
    writer = GalleryWriter(Path("gallery").absolute())
    for index, name in enumerate(names):
        writer.add_batch([name], {label: images[index : index + 1] for label, images in columns.items()})
    entries = writer.finish_entries()
    return writer.write_page(title, entries, real_targets, score_rows, protocol), entries


def read_entry_names(path):
    return re.findall(r'<figure data-name="(.*?)"', path.read_text())


def test_entries_are_sorted_by_the_error_against_the_truth():
    source = make_pixels()
    columns = dict(input=[source] * 3, output=[source + 5, source + 40, source + 20], truth=[source + 2] * 3)
    path, entries = write_gallery(["a.png", "b.png", "sub/c.png"], columns)
    assert read_entry_names(path) == ["b.png", "sub/c.png", "a.png"]
    assert [(entry.measurements["mae"], entry.measurements["change"]) for entry in entries] == [
        (3, 5),
        (38, 40),
        (18, 20),
    ]
    assert entries[0].size == (14, 9)
    assert np.array_equal(Image.open("gallery/output/sub/c.png"), (source + 20).permute(1, 2, 0))


def test_entries_without_a_truth_are_sorted_by_edge_correlation():
    source, unrelated = make_pixels(1), make_pixels()
    outputs = [source.expand(3, -1, -1), unrelated, source // 4 * 3 + unrelated // 4]
    path, entries = write_gallery(["a.png", "b.png", "c.png"], dict(input=[source] * 3, output=outputs))
    assert read_entry_names(path) == ["b.png", "c.png", "a.png"]
    assert entries[0].measurements == pytest.approx(dict(edge_correlation=1, change=0))


def test_only_the_displayed_real_targets_are_read():
    targets = [make_pixels() for _ in range(REAL_TARGET_COUNT + 1)]
    write_gallery(["a.png"], dict(input=targets[:1], output=targets[:1]), iterator := iter(targets))
    assert len(list(iterator)) == 1
    for path, pixels in zip(sorted(Path("gallery/real").iterdir()), targets[:-1], strict=True):
        assert np.array_equal(Image.open(path), pixels.permute(1, 2, 0))


def test_the_page_has_no_absolute_path(tmp_path):
    protocol = dict(checkpoint=tmp_path / "run/best.pth", data_root="/srv/private/data/horses", num_real=None)
    path, _ = write_gallery(["a.png"], dict(input=[make_pixels()], output=[make_pixels()]), protocol=protocol)
    text = path.read_text()
    assert "<td>run/best.pth" in text and "<td>data/horses" in text
    assert not any(each in text for each in (str(tmp_path), "private", "num_real"))


def test_the_page_of_a_test_has_the_reference_rows_as_columns_of_its_scores(run_cli, tiny_config, trained_run):
    run_cli("test", tiny_config, trained_run, "--work-dir", "scored")
    (path,) = Path("scored").glob("*/index.html")
    report, text = json.loads(path.with_name("metrics.json").read_text()), path.read_text()
    references = report["protocol"]["references"]
    assert re.findall(r'scope="col">([\w ]+)', text) == ["outputs", "untranslated inputs", "real training images"]
    rows = report, references["inputs"], references["real_train"]
    assert ">swd" + "".join(f"<td>{row['swd']:.4g}" for row in rows) in text
    assert "references" not in text and str(trained_run.parent) not in text


@requires_browser
def test_the_browser_shows_markup_as_text_and_loads_every_image():
    names = [f"{MARKUP}.png", os.fsdecode(b"latin-\xe9.png")]
    columns = dict(input=[make_pixels()] * 2, output=[make_pixels()] * 2)
    score_rows = {"outputs": {MARKUP: 1.23456, "swd": 2.0}, MARKUP: {"swd": 3.0}}
    path, _ = write_gallery(names, columns, [make_pixels()], MARKUP, score_rows, {MARKUP: MARKUP})
    with open_page(path.as_uri(), path.parent.as_uri()) as page:
        page.wait_for_function("[...document.images].every(image => image.complete)")
        assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [14] * 5
        assert page.title() == MARKUP and page.locator("b").count() == 0
        assert page.locator("bdi").all_text_contents() == [MARKUP, "latin-?"]
        assert page.locator("figure a").all_text_contents() == ["input", "output"] * 2
        assert page.locator("td").all_inner_texts() == ["", "1.235", "", "2", "3", MARKUP]


@requires_browser
def test_the_browser_sorts_filters_and_paginates_10000_entries():
    writer = GalleryWriter(Path("gallery").absolute())
    writer.column_labels = ["input", "output"]
    entries = [
        GalleryEntry(f"{index}.png", (64, 64), dict(edge_correlation=-index / 1e4, change=(index + 7) % 10_000))
        for index in range(10_000)
    ]
    # The second list stands for another process's duplicates.
    path = writer.write_page("title", entries + entries[:3], (), {}, {})
    with open_page(path.as_uri(), path.parent.as_uri()) as page:
        names = page.locator("bdi")
        expect(page.locator("#range")).to_have_text(f"1\N{EN DASH}{PAGE_SIZE} of 10000")
        assert names.all_text_contents() == [str(9999 - index) for index in range(PAGE_SIZE)]
        page.get_by_role("button", name="Next").click()
        expect(names.first).to_have_text(str(9999 - PAGE_SIZE))
        page.get_by_label("Order").select_option("change")
        expect(names.first).to_have_text("9993")
        page.get_by_label("Reverse").check()
        expect(names.first).to_have_text("9992")
        page.get_by_label("Order").select_option("name")
        page.get_by_role("searchbox").fill("123.")
        expect(names).to_have_text([f"{digit or ''}123" for digit in range(9, -1, -1)])
