"""`prepare`, on small archives of the real layouts."""

import io
import os
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from i2i_zoo.data.public import layout, sources
from i2i_zoo.data.public.catalogue import DIRECTORY_NAMES, PUBLIC_DATASETS
from tests.helpers import make_test_image


def encode_image(image, image_format="PNG"):
    image.save(file := io.BytesIO(), image_format)
    return file.getvalue()


def write_archive(path, files):
    with zipfile.ZipFile(path, "w") as zipped:
        for name, content in files.items():
            zipped.writestr(name, content)
    return Path(path)


def extract_archive(path, directory):
    zipfile.ZipFile(path).extractall(directory)
    return Path(directory)


def list_directories(root):
    return {directory.name: sorted(os.listdir(directory)) for directory in Path(root).iterdir()}


def make_cyclegan_files(prefix="horse2zebra/", stem="n"):
    return {
        f"{prefix}{directory}/{stem}{i}.jpg": encode_image(make_test_image(20, 20, i), "JPEG")
        for directory in DIRECTORY_NAMES
        for i in range(2)
    }


EXPECTED_LAYOUT = {directory: ["n0.jpg", "n1.jpg"] for directory in DIRECTORY_NAMES}


@pytest.fixture(autouse=True)
def requested_paths(tmp_path, monkeypatch):
    """Serve each set that has a URL from `served/NAME.zip` on loopback, and yield the list of requested paths."""
    paths = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *args):
            paths.append(self.path)

    (tmp_path / "served").mkdir()
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path / "served")) as server:
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for name, dataset in PUBLIC_DATASETS.items():
            if dataset.origin.startswith("http"):
                monkeypatch.setitem(
                    PUBLIC_DATASETS, name, dataset._replace(origin=f"http://127.0.0.1:{server.server_port}/{name}.zip")
                )
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield paths
        server.shutdown()


@pytest.mark.parametrize(("name", "prefix"), [("horse2zebra", "horse2zebra/"), ("horse2zebra", "")])
def test_prepare_downloads_once_and_compares_the_counts(run_cli, requested_paths, name, prefix):
    files = make_cyclegan_files(prefix)
    write_archive(
        f"served/{name}.zip", files | {f"__MACOSX/{prefix}trainA/n9.jpg": b"", f"{prefix}trainA/Thumbs.db": b""}
    )
    for _ in range(2):
        with pytest.warns(match="trainA, trainB, testA, testB are not the paper's"):
            assert f"2 images; the paper has {PUBLIC_DATASETS[name].counts[0]}" in run_cli("prepare", name, "data")
    assert list_directories("data") == EXPECTED_LAYOUT and len(requested_paths) == 1
    assert Path("data/testB/n1.jpg").read_bytes() == files[f"{prefix}testB/n1.jpg"]


@pytest.mark.parametrize("selfie_side", ["A", "B"])
@pytest.mark.parametrize(("prefix", "anime_format"), [("female_", "PNG"), ("female_", "JPEG"), ("renamed_", "PNG")])
def test_selfies_become_a_whichever_side_the_copy_has_them_on(run_cli_expect_error, selfie_side, prefix, anime_format):
    files = {}
    for directory in DIRECTORY_NAMES:
        name, image_format = (
            (f"{prefix}7.jpg", "JPEG") if directory.endswith(selfie_side) else ("0007.jpg", anime_format)
        )
        files[f"selfie2anime/{directory}/{name}"] = encode_image(make_test_image(9, 9), image_format)
    extract_archive(write_archive("served/selfie2anime.zip", files), "copy")
    layout.prepare_dataset("selfie2anime", Path("data"))
    expected = {
        directory: [f"{prefix}7.jpg" if directory.endswith("A") else "0007.jpg"] for directory in DIRECTORY_NAMES
    }
    assert list_directories("data") == expected
    if selfie_side == "B":
        assert "NEW_DIRECTORY --source copy/selfie2anime" in run_cli_expect_error(
            "prepare", "selfie2anime", "copy/selfie2anime"
        )
    layout.prepare_dataset("selfie2anime", Path("again"), ["copy/selfie2anime"])
    assert list_directories("again") == expected


def test_afhq_gives_cats_and_dogs():
    animals = [(split, animal) for split in ("train", "val") for animal in ("cat", "dog", "wild")]
    write_archive(
        "served/cat2dog.zip", {f"afhq/{split}/{animal}/{split}_{animal}.jpg": b"x" for split, animal in animals}
    )
    layout.prepare_dataset("cat2dog", Path("data"))
    expected = "train_cat.jpg", "train_dog.jpg", "val_cat.jpg", "val_dog.jpg"
    assert list_directories("data") == {
        directory: [name] for directory, name in zip(DIRECTORY_NAMES, expected, strict=True)
    }


def test_a_bad_download_is_reported_and_not_kept(run_cli_expect_error, run_cli):
    assert "404" in run_cli_expect_error("prepare", "maps", "data")
    contents = write_archive("served/maps.zip", make_cyclegan_files()).read_bytes()
    for corrupt_contents, message in [
        (contents[:900], "is truncated"),
        (contents[:100] + b"\0\1" + contents[102:], "Cannot unpack"),
    ]:
        Path("served/maps.zip").write_bytes(corrupt_contents)
        assert message in run_cli_expect_error("prepare", "maps", "data")
        assert not list(Path("data").glob("t*"))
    Path("served/maps.zip").write_bytes(contents)
    run_cli("prepare", "maps", "data")
    assert list_directories("data") == EXPECTED_LAYOUT


@pytest.mark.parametrize(("owner", "function"), [(layout, "_write_file"), (Path, "rename")])
def test_an_interrupted_attempt_cannot_be_trained_on_and_is_finished_by_the_next(
    monkeypatch, requested_paths, owner, function
):
    write_archive("served/maps.zip", make_cyclegan_files())
    calls, original = iter(range(3)), getattr(owner, function)

    def call_or_interrupt(*args):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return original(*args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, function, call_or_interrupt)
        layout.prepare_dataset("maps", Path("data"))
    assert not Path("data/trainA").exists()
    layout.prepare_dataset("maps", Path("data"))
    assert list_directories("data") == EXPECTED_LAYOUT and len(requested_paths) == 1


def test_nothing_is_unpacked_outside_the_directory(tmp_path):
    unsafe_names = [
        "../trainA/../../a.jpg",
        f"{tmp_path}/b.jpg",
        "maps/trainA/../../../c.jpg",
        "maps/trainA/..\\..\\d.jpg",
    ]
    write_archive(
        "maps.zip", make_cyclegan_files("maps/") | dict.fromkeys([*unsafe_names, "maps/trainA/C:e.jpg"], b"x")
    )
    layout.prepare_dataset("maps", Path("deep/data"), ["maps.zip"])
    assert list_directories("deep/data") == EXPECTED_LAYOUT and len(list(tmp_path.rglob("*.jpg"))) == 8


def test_a_huge_member_is_rejected(monkeypatch, run_cli_expect_error):
    monkeypatch.setattr(sources, "MAX_FILE_BYTES", 10)
    assert "larger than the limit" in run_cli_expect_error(
        "prepare", "maps", "data", "--source", write_archive("a.zip", make_cyclegan_files())
    )


def test_a_directory_is_linked_and_other_sets_and_images_are_unchanged(run_cli, run_cli_expect_error):
    Path("all").mkdir()
    extract_archive(write_archive("all/maps.zip", make_cyclegan_files("maps/")), "all")
    extract_archive(write_archive("other.zip", make_cyclegan_files("facades/", "f")), "all")
    run_cli("prepare", "maps", "data", "--source", "all")
    assert list_directories("data") == EXPECTED_LAYOUT and Path("data/trainA/n0.jpg").samefile("all/maps/trainA/n0.jpg")
    assert "could be the data set" in run_cli_expect_error("prepare", "apple2orange", "more", "--source", "all")
    assert "already holds other images" in run_cli_expect_error("prepare", "facades", "data", "--source", "all")
    assert list_directories("data") == EXPECTED_LAYOUT


def test_a_set_that_needs_an_account_names_the_required_files(run_cli_expect_error):
    assert "gtFine_trainvaltest.zip" in run_cli_expect_error("prepare", "cityscapes", "data")
    assert "Did you mean 'cityscapes'" in run_cli_expect_error("prepare", "cityscape", "data")
    assert not Path("data").exists()


def test_cityscapes_is_resized_and_its_ids_become_label_maps(run_cli_expect_error):
    ids = np.tile(np.repeat(np.uint8([7, 18, 26, 33]), 128), (256, 1))
    labels, photos = {}, {}
    for split, city in dict(train="aachen", val="lindau", test="berlin").items():
        scene = f"{split}/{city}/{city}_000000_000019"
        labels[f"gtFine/{scene}_gtFine_labelIds.png"] = encode_image(Image.fromarray(ids))
        labels[f"gtFine/{scene}_gtFine_color.png"] = encode_image(Image.new("RGBA", (512, 256), (128, 64, 128, 0)))
        labels[f"gtFine/{scene}_gtFine_instanceIds.png"] = b""
        photos[f"leftImg8bit/{scene}_leftImg8bit.png"] = encode_image(make_test_image(512, 256))
    archives = [
        str(write_archive("gtFine_trainvaltest.zip", labels)),
        str(write_archive("leftImg8bit_trainvaltest.zip", photos)),
    ]
    assert "There is no leftImg8bit/train" in run_cli_expect_error(
        "prepare", "cityscapes", "data", "--source", archives[0]
    )
    assert set(layout.prepare_dataset("cityscapes", Path("data"), archives).values()) == {1}
    a, b, label_map = (Image.open(f"data/test{suffix}/lindau_000000_000019.png") for suffix in ("A", "B", "Labels"))
    assert a.getcolors() == [(256 * 256, (128, 64, 128))]
    assert np.array_equal(b, make_test_image(512, 256).resize((256, 256), Image.Resampling.BICUBIC))
    colors = np.repeat([(128, 64, 128), (0, 0, 0), (0, 0, 142), (119, 11, 32)], 64, axis=0)
    assert (np.array(label_map) == colors).all()


@pytest.mark.parametrize("photo_side", ["A", "B"])
def test_cuts_prepared_cityscapes_gets_color_maps_in_a(photo_side):
    # Road, parking (which is not evaluated), car and bicycle.
    colors = np.tile(
        np.uint8([(128, 64, 128), (250, 170, 160), (0, 0, 142), (119, 11, 32)]).repeat(128, 0), (256, 1, 1)
    )
    for directory in DIRECTORY_NAMES:
        image = (
            make_test_image(256, 256) if directory.endswith(photo_side) else Image.fromarray(colors).resize((256, 256))
        )
        Path("cut", directory).mkdir(parents=True)
        image.save(f"cut/{directory}/12_{directory[-1]}.jpg", quality=100, subsampling=0)
    with pytest.warns(match="labels are recovered"):
        layout.prepare_dataset("cityscapes", Path("data"), ["cut"])
    color_map, photo, labels = (
        np.array(Image.open(f"data/test{suffix}/12.png"), int) for suffix in ("A", "B", "Labels")
    )
    assert abs(color_map - colors[:, ::2]).mean() < 2 and abs(photo - make_test_image(256, 256)).mean() < 2
    colors[:, 128:256] = 0
    assert (labels == colors[:, ::2]).all(axis=2).mean() > 0.97
    assert ((labels == colors[:, ::2]).all(axis=2) | ~labels.any(axis=2)).all()


def make_celeba_files(count, kaggle):
    """Every third face is a man's and every fifth has glasses. The last tenth is held out."""
    names, delimiter = {number: f"{number:06}.jpg" for number in range(1, count + 1)}, "," if kaggle else " "
    attributes = [f"{name} {1 if n % 5 == 0 else -1} {1 if n % 3 == 0 else -1}" for n, name in names.items()]
    parts = [f"{name} {0 if n <= 0.9 * count else 1 + n % 2}" for n, name in names.items()]
    headers = (
        (["image_id Eyeglasses Male"], ["image_id partition"]) if kaggle else ([str(count), "Eyeglasses Male"], [])
    )
    lists = dict(list_attr_celeba=headers[0] + attributes, list_eval_partition=headers[1] + parts)
    files = {f"{'img_align_celeba/' * (1 + kaggle)}{name}": b"x" for name in names.values()}
    for stem, lines in lists.items():
        files[f"{stem}.{'csv' if kaggle else 'txt'}"] = "\n".join(lines).replace(" ", delimiter)
    return files


def list_image_ids(directory):
    return sorted(int(path.stem) for path in Path("data", directory).iterdir())


@pytest.mark.parametrize("kaggle", [False, True])
@pytest.mark.parametrize(("name", "step"), [("male2female", 3), ("glasses", 5)])
def test_celeba_is_split_as_council_gan_splits_it(run_cli_expect_error, name, step, kaggle):
    files = make_celeba_files(100, kaggle)
    layout.prepare_dataset(name, Path("data"), [str(write_archive("archive.zip", files))])
    expected = [
        [n for n in span if (n % step == 0) == has_attribute]
        for span in (range(1, 91), range(91, 101))
        for has_attribute in (1, 0)
    ]
    assert list(map(list_image_ids, DIRECTORY_NAMES)) == expected
    del files[next(iter(files))]
    assert "image 000001" in run_cli_expect_error(
        "prepare", name, "more", "--source", write_archive("short.zip", files)
    )


def test_the_face_splits_follow_ittr():
    faces = write_archive("archive.zip", make_celeba_files(3000, True))
    art = write_archive("metfaces.zip", {f"metfaces/images/{n}.png": b"x" for n in range(1000, 1310)})
    cartoons = write_archive("c.zip", {"cartoon_data/trainB/1.png": b"x", "cartoon_data/testB/2.png": b"x"})
    men, women = list(range(3, 3001, 3)), [n for n in range(1, 3001) if n % 3]
    layout.prepare_dataset("face2metface", Path("data"), [str(faces), str(art)])
    expected = men[:750] + women[:750], range(1000, 1310), men[750:900] + women[750:900], range(1000, 1300)
    assert list(map(list_image_ids, DIRECTORY_NAMES)) == list(map(sorted, expected))
    Path("data").rename("done")
    layout.prepare_dataset("female2cartoon", Path("data"), [str(faces), str(cartoons)])
    assert list(map(list_image_ids, DIRECTORY_NAMES)) == [women[:1500], [1], women[1500:1800], [2]]
