"""Made-up scientific files, and a generator whose result is known."""

from pathlib import Path

import nibabel
import numpy as np
import pydicom
import tifffile
from PIL import Image
from pydicom import uid

from i2i_zoo.inference import Translator
from i2i_zoo.inference.directories import translate_files
from i2i_zoo.inference.planning import plan_outputs
from i2i_zoo.models import Generator
from i2i_zoo.structures.pixels import convert_channels

# 10 m pixels in UTM zone 33 north.
GEO_TAGS = [
    (33550, "d", 3, (10.0, 10.0, 0.0)),
    (33922, "d", 6, (0.0, 0.0, 0.0, 399960.0, 5900040.0, 0.0)),
    (34735, "H", 16, (1, 1, 0, 3, 1024, 0, 1, 1, 1026, 34737, 9, 0, 3072, 0, 1, 32633)),
    (34737, "s", 0, b" UTM 33N|"),
]
PATIENT_NAME = "PATIENT^PLACEHOLDER"


class IdentityGenerator(Generator):
    tap_channels, default_taps = {}, ()

    def stages(self, image, noise):
        yield "output", convert_channels(image, self.out_channels)


def translate_unchanged(source, destination, channels=1, output_format=None, **kwargs):
    """Pass files through `translate` with an identity generator, and return the messages of the failures."""
    translator = Translator(IdentityGenerator(*np.broadcast_to(channels, 2).tolist()), **kwargs)
    plan = plan_outputs(Path(source), Path(destination), 1, True, output_format, translator.specs)
    return [str(error) for error in translate_files(translator, plan)]


def make_values(shape, low=0, high=1, dtype=np.float32, seed=0):
    """Return smooth random (..., H, W, C) values from about `low` to `high`."""
    *leading, height, width, band_count = shape
    coarse = np.random.default_rng(seed).random((int(np.prod(leading)) * band_count, 2 + height // 8, 2 + width // 8))
    planes = [Image.fromarray(each.astype("f")).resize((width, height), Image.Resampling.BILINEAR) for each in coarse]
    values = np.moveaxis(np.reshape(planes, (*leading, band_count, height, width)), -3, -1)
    return np.ascontiguousarray(low + (high - low) * values.astype(float)).astype(dtype)


def make_nuclei(seed, background, foreground, side=32):
    """Return uint8 RGB discs on a noisy background, and their mask."""
    rng, (y, x) = np.random.default_rng(seed), np.mgrid[:side, :side]
    mask = np.any(
        [np.hypot(y - row, x - column) < 4 for row, column in rng.integers(3, side - 3, (side**2 // 256, 2))], 0
    )
    pixels = np.where(mask[..., None], foreground, background) + rng.normal(0, 4, (side, side, 1))
    return np.broadcast_to(pixels.clip(0, 255), (side, side, 3)).astype(np.uint8), mask.astype(np.uint8)


def write_geotiff(path, values, no_data=None, **kwargs):
    tags = GEO_TAGS + [(42113, "s", 0, str(no_data))] * (no_data is not None)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(
        path, values, photometric="minisblack", planarconfig="contig", extratags=tags, metadata=None, **kwargs
    )


def write_nifti(path, volume, affine=np.diag([0.9, 0.9, 1.1, 1])):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(volume, affine), path)


def write_ct_series(directory, volume, name_format="{}.dcm", **tags):
    """Write int16 (slices, H, W) Hounsfield units as a CT scanner does, with an intercept."""
    Path(directory).mkdir(parents=True, exist_ok=True)
    shared = dict(PatientName=PATIENT_NAME, PatientID=PATIENT_NAME, Modality="CT", SOPClassUID=uid.CTImageStorage)
    shared |= {key: uid.generate_uid() for key in ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")}
    shared |= dict(ImageType=["ORIGINAL", "PRIMARY", "AXIAL"], ImageOrientationPatient=[1, 0, 0, 0, 1, 0])
    shared |= dict(PixelSpacing=[0.5, 0.7], RescaleSlope=1, RescaleIntercept=-1024, WindowCenter=40, WindowWidth=80)
    for index, values in enumerate(volume):
        dataset = pydicom.Dataset()
        dataset.update(shared | dict(InstanceNumber=index + 1, ImagePositionPatient=[0, 0, 2.5 * index]) | tags)
        dataset.private_block(0x0009, "SCANNER", create=True).add_new(1, "LO", "private")
        dataset.set_pixel_data((values + 1024).astype(np.int16), "MONOCHROME2", 16)
        dataset.save_as(Path(directory, name_format.format(index)), enforce_file_format=True)
