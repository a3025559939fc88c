"""NIfTI volumes, through nibabel."""

import gzip
import logging
from pathlib import Path
from typing import Any, BinaryIO, cast

import nibabel
import numpy as np
from nibabel import orientations

from i2i_zoo.data.images.checks import ImageError
from i2i_zoo.data.images.raster import ArrayRaster, Plane, apply_rescale

# The directions of the slices, rows and columns of an axial volume, which give the view of radiology and of DICOM.
_AXIAL_ORIENTATION = orientations.axcodes2ornt("IPL")
# Slices follow the axis of the acquisition if its spacing is this multiple of both others. Otherwise they are axial.
_MIN_THICK_SLICE_RATIO = 1.5

# nibabel prints each header field that it repairs.
logging.getLogger("nibabel.global").setLevel(logging.CRITICAL)


class NiftiRaster(ArrayRaster):
    """A .nii or .nii.gz file. Its slices do not depend on the order or the directions in which it stores its axes.

    A fourth axis of the length `channels` holds bands. Other axes beyond the third enumerate more slices.
    """

    def __init__(self, path: Path, channels: int) -> None:
        super().__init__(path, channels)
        self.image: Any = nibabel.load(path)
        if not isinstance(self.image, nibabel.Nifti1Image) or self.image.ndim < 2:
            raise ImageError("it is not a NIfTI image of at least two axes.")
        shape, proxy = self.image.shape, cast(Any, self.image.dataobj)
        self.own_suffix = ".nii.gz" if path.suffix.lower() == ".gz" else ".nii"
        self.has_band_axis = len(shape) > 3 and shape[-1] == channels
        self._transform = orientations.ornt_transform(nibabel.io_orientation(self.image.affine), _AXIAL_ORIENTATION)
        # Both are in the order of the axial volume's axes.
        order = self._transform[:, 0].argsort()
        lengths, spacings = np.array([*shape, 1][:3])[order], nibabel.affines.voxel_sizes(self.image.affine)[order]
        is_thick = spacings.max() >= _MIN_THICK_SLICE_RATIO * np.median(spacings)
        self._slice_axis = int(lengths.argmin() if lengths.min() == 1 else spacings.argmax() if is_thick else 0)
        self.set_shape(self._arrange_axes(np.broadcast_to(0, shape), self.has_band_axis).shape, proxy.dtype)
        self.dtype = apply_rescale(np.zeros(1, self.dtype), proxy.slope, proxy.inter).dtype
        self.is_picture = self.dtype == np.uint8

    def load_array(self) -> np.ndarray:
        return self._arrange_axes(self.image.dataobj.get_unscaled(), self.has_band_axis)

    def create_plane(self, samples: np.ndarray) -> Plane:
        return super().create_plane(apply_rescale(samples, self.image.dataobj.slope, self.image.dataobj.inter))

    def write_translation(self, array: np.ndarray, file: BinaryIO, description: str, is_compressed: bool) -> None:
        """Write (*slice_shape, H, W, C) `array` to `file`, with this file's axes, geometry and units of length."""
        shape = self.image.shape[:-1] if self.has_band_axis else self.image.shape
        if has_bands := array.shape[-1] > 1:
            shape = (*shape, *[1] * (3 - len(shape)), array.shape[-1])
        stored = np.empty(shape, array.dtype, order="F")
        self._arrange_axes(stored, has_bands)[:] = array
        header = self.image.header.copy()
        header.extensions.clear()
        header["descrip"], header["cal_min"], header["cal_max"] = description, 0, 0
        # Without an affine, nibabel leaves the header's two transforms and their codes unchanged.
        data = type(self.image)(stored, None, header, dtype=stored.dtype).to_bytes()
        file.write(gzip.compress(data, 1, mtime=0) if is_compressed else data)

    def _arrange_axes(self, stored: np.ndarray, has_bands: bool) -> np.ndarray:
        """Return a (*slice_shape, H, W, C) view of `stored`."""
        array = orientations.apply_orientation(stored[..., None] if stored.ndim == 2 else stored, self._transform)
        array = np.moveaxis(array if has_bands else array[..., None], self._slice_axis, 0)
        return np.moveaxis(array, (0, 1, 2), (-4, -3, -2))


def read_description(path: Path) -> str:
    """Return the header field `descrip` of the NIfTI file `path`."""
    image: Any = nibabel.load(path)
    return image.header["descrip"].item().decode("latin-1")
