"""Time the crop loader and streamed translation on made-up files, which are written to DIRECTORY (about 4 GB).

    python benchmarks/large_files.py DIRECTORY [--width N] [--cases NAME ...]

Times are CPU seconds, with torch on one thread. Each translation is a separate process, whose peak memory is reported.
"""

import argparse
import io
import itertools
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

ROOT = Path(__file__).resolve().parents[1]
sys.path[0] = str(ROOT)

from i2i_zoo.data import UnpairedImages
from i2i_zoo.data.loading import build_loader, preload_images
from i2i_zoo.engine.runs import train
from tests.scientific import make_values, write_geotiff

TILE_SIDE, BATCH_SIZE, STEP_COUNT = 256, 4, 2000
# The side and the band count of each file to translate.
TRANSLATIONS = dict(small_scene=(2745, 4), scene=(10980, 4), small_slide=(10000, 3), slide=(40000, 3))
# A child's peak memory starts at its parent's, so a small process starts the command.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(f"{usage.ru_utime + usage.ru_stime:.0f} s, {usage.ru_maxrss * 1024 / 1e9:.2f} GB")
"""


def write_large_file(path: Path, side: int, band_count: int) -> Path:
    """Write a uint16 GeoTIFF of four bands, or a JPEG-compressed slide with a disc of tissue on 28% of its area."""
    if path.exists():
        return path
    count, options = -(-side // TILE_SIDE), dict(shape=(side, side, band_count), tile=(TILE_SIDE, TILE_SIDE))
    if band_count == 4:
        tiles = itertools.cycle(make_values((8, TILE_SIDE, TILE_SIDE, 4), 100, 4000, np.uint16))
        write_geotiff(path, itertools.islice(tiles, count**2), 0, dtype="uint16", **options)
        return path
    encoded = []
    for pixels in (np.full((TILE_SIDE, TILE_SIDE, 3), 240, np.uint8), make_values((256, 256, 3), 0, 255, np.uint8)):
        Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG", quality=90)
        encoded.append(buffer.getvalue())
    is_tissue = np.hypot(*np.mgrid[:count, :count] / count - 0.5) < 0.3
    path.parent.mkdir(parents=True, exist_ok=True)
    tiles = (encoded[each] for each in is_tissue.ravel().tolist())
    tifffile.imwrite(path, tiles, dtype="uint8", compression="jpeg", photometric="ycbcr", **options)
    return path


def write_photographs(directory: Path, side: int, count: int) -> None:
    if not directory.exists():
        directory.mkdir(parents=True)
        Image.fromarray(make_values((side, side, 3), 0, 255, np.uint8)).save(directory / "0.jpg", quality=90)
        for index in range(1, count):
            os.link(directory / "0.jpg", directory / f"{index}.jpg")


def time_loader(directory: Path, crop_size: int, channels: int) -> float:
    """Return the CPU milliseconds per batch of a whole run, with its start and all decoding."""
    start_time = time.process_time()
    dataset = UnpairedImages(crop_size, [], source=str(directory), target=str(directory), channels=channels, crop=True)
    loader = build_loader(dataset, BATCH_SIZE, num_workers=0, seed=0)
    loader.batch_sampler.stop = STEP_COUNT
    preload_images(loader, bool)
    for _ in loader:
        pass
    return 1000 * (time.process_time() - start_time) / STEP_COUNT


def time_translation(path: Path, channels: int, width: int, directory: Path) -> str:
    shutil.rmtree(run := directory / "run", ignore_errors=True)
    settings = {f"train_dataloader.dataset.{key}": str(path.parent) for key in ("source", "target")}
    settings |= {"model.channels": channels, "model.generator.width": width, "model.generator.num_blocks": 1}
    settings |= {"crop": True, "image_size": 64, "train_cfg.max_iters": 1, "val_dataloader": None}
    train("ittr/ittr-cut_horse2zebra", settings | dict(data_root=".", work_dir=str(run), log_level="ERROR"))
    command = [
        sys.executable,
        "-m",
        "i2i_zoo",
        "translate",
        run,
        path,
        directory / "out.tif",
        "--overwrite",
        "--no-fast",
    ]
    environment = dict(os.environ, OMP_NUM_THREADS="1")
    return subprocess.check_output(
        [sys.executable, "-c", MEASURE, *command], cwd=ROOT, env=environment, text=True
    ).strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--width", type=int, default=2, help="of the generator, a one-block ITTR")
    parser.add_argument("--cases", nargs="+", choices=["loader", *TRANSLATIONS], default=["loader", *TRANSLATIONS])
    args = parser.parse_args()
    directory = args.directory.resolve()
    paths = {name: write_large_file(directory / name / "0.tif", *shape) for name, shape in TRANSLATIONS.items()}
    if "loader" in args.cases:
        for name, (side, count) in dict(small_jpegs=(300, 1000), large_jpegs=(6000, 4), many_jpegs=(6000, 100)).items():
            write_photographs(directory / name, side, count)
        for name in ("small_jpegs", "large_jpegs", "many_jpegs", "scene", "slide"):
            times = [time_loader(directory / name, size, 4 if name == "scene" else 3) for size in (64, 256)]
            print(f"loader, {name}: {times[0]:.1f} ms per batch at 64 px, {times[1]:.1f} ms at 256 px", flush=True)
    for name in filter(TRANSLATIONS.__contains__, args.cases):
        print(
            f"translate, {name}: {time_translation(paths[name], TRANSLATIONS[name][1], args.width, directory)}",
            flush=True,
        )


if __name__ == "__main__":
    main()
