"""Compare tiled translation with a pass over the whole image, and with tiles that share nothing.

    python benchmarks/tiles.py CHECKPOINT IMAGE OUT.png [--tile N]

The image is translated at its own scale, and must be small enough for one pass. Differences are in 8-bit levels.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import torch

sys.path[0] = str(Path(__file__).resolve().parents[1])

from i2i_zoo import Translator
from i2i_zoo.data.arrays import convert_depth
from i2i_zoo.data.images import open_raster, write_image
from i2i_zoo.data.images.values import encode_plane
from i2i_zoo.evaluation.reports import render_sample_grid
from i2i_zoo.structures.domains import DomainSpec


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint")
    parser.add_argument("image", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--tile", type=int, default=512)
    args = parser.parse_args()
    image, side = (
        convert_depth(encode_plane(open_raster(args.image).read_single_plane(), DomainSpec("A")), np.uint8),
        args.tile,
    )

    whole, tiled = (Translator.from_checkpoint(args.checkpoint, "native", tile) for tile in (max(image.shape), side))
    bands = np.split(image, range(side, image.shape[0], side))
    naive = np.vstack([np.hstack(whole(np.split(band, range(side, image.shape[1], side), 1))) for band in bands])
    outputs = dict(whole=whole(image), shared=tiled(image), naive=naive)
    for name in ("shared", "naive"):
        gaps = abs(outputs[name].astype(float) - outputs["whole"])
        print(f"{name}: mean difference {gaps.mean():.2f}, 99th percentile {np.percentile(gaps, 99):.0f}")
    row = [torch.from_numpy(pixels).permute(2, 0, 1) for pixels in outputs.values()]
    write_image(render_sample_grid({"\n".join(outputs): row}), args.out)


if __name__ == "__main__":
    main()
