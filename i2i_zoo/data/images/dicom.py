"""DICOM images, through pydicom. Only tags that describe the pixels are read, so no error or log holds another."""

import logging
import warnings
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pydicom
from pydicom import uid
from pydicom.pixels import apply_color_lut, apply_modality_lut, pixel_array

from i2i_zoo.data.images.checks import ImageError
from i2i_zoo.data.images.dicom_codecs import register_plugin
from i2i_zoo.data.images.raster import ArrayRaster, apply_rescale
from i2i_zoo.structures.pixels import ValueRange

# These describe the original pixels, or are a copy of them.
_OUTDATED_KEYWORDS = frozenset(
    """WindowCenter WindowWidth WindowCenterWidthExplanation VOILUTFunction VOILUTSequence FrameVOILUTSequence
    ModalityLUTSequence PixelValueTransformationSequence RealWorldValueMappingSequence RescaleSlope RescaleIntercept
    RescaleType PixelPaddingValue PixelPaddingRangeLimit SmallestImagePixelValue LargestImagePixelValue
    SmallestPixelValueInSeries LargestPixelValueInSeries IconImageSequence PresentationLUTShape ICCProfile
    FloatPixelData DoubleFloatPixelData ExtendedOffsetTable ExtendedOffsetTableLengths""".split()  # noqa: SIM905
)

# pydicom's warnings and logs quote the values that violate the standard, which may identify a patient.
warnings.filterwarnings("ignore", module=r"pydicom\.")
logging.getLogger("pydicom").propagate = False
register_plugin()


class DicomRaster(ArrayRaster):
    """A DICOM file of one or more frames. Gray values are in the modality's units, with the highest as white."""

    def __init__(self, path: Path, channels: int) -> None:
        super().__init__(path, channels)
        header = pydicom.dcmread(path, stop_before_pixels=True)
        if "Rows" not in header:
            raise ImageError("it is a DICOM file without an image.")
        frame_count, self.own_suffix = int(header.get("NumberOfFrames") or 1), ".dcm"
        is_color = header.SamplesPerPixel > 1 or header.PhotometricInterpretation == "PALETTE COLOR"
        self.band_count, self.series_id = 3 if is_color else 1, str(header.get("SeriesInstanceUID") or path)
        self.position = number if isinstance(number := header.get("InstanceNumber"), int) else 0
        shape = (*[frame_count] * (frame_count > 1), header.Rows, header.Columns, self.band_count)
        self.set_shape(shape, np.uint8 if header.BitsAllocated == 8 else np.int16)
        self.is_picture = is_color or (self.is_picture and _read_rescale(header, 1).tolist() == [[1, 0]])

    def load_array(self) -> np.ndarray:
        dataset = pydicom.dcmread(self.path)
        stored = pixel_array(dataset)
        if dataset.PhotometricInterpretation == "PALETTE COLOR":
            return apply_color_lut(stored, dataset)[..., :3]
        if self.band_count == 3:
            return stored
        if (padding := _find_padding(stored, dataset)).any() and not padding.all():
            # Viewers show padding as background, such as the air around a CT scanner's field of view.
            is_inverted = dataset.PhotometricInterpretation == "MONOCHROME1"
            stored = np.where(padding, (np.max if is_inverted else np.min)(stored[~padding]), stored)
        if dataset.PhotometricInterpretation == "MONOCHROME1":
            stored = (-1 if dataset.PixelRepresentation else 2**dataset.BitsStored - 1) - stored
        if "ModalityLUTSequence" in dataset:
            return apply_modality_lut(stored, dataset)[..., None]
        slopes, intercepts = _read_rescale(dataset, self.slice_count).T.reshape(2, *self.slice_shape, 1, 1)
        return apply_rescale(stored, slopes, intercepts)[..., None]

    def write_translation(
        self, array: np.ndarray, file: BinaryIO, description: str, series_uid: str, value_range: ValueRange
    ) -> None:
        """Write a derived image with this file's patient, study and geometry, and without its private tags.

        Args:
            array: The values, (*slice_shape, H, W, C). With three bands, they are uint8.
            file: The output.
            description: Its DerivationDescription.
            series_uid: The new SeriesInstanceUID.
            value_range: The bounds of `array`, to which 16 bits are scaled if no integer of that size holds its dtype.
        """
        dataset = pydicom.dcmread(self.path, stop_before_pixels=True)
        dataset.walk(_remove_outdated_element)
        source = pydicom.Dataset()
        source.ReferencedSOPClassUID = dataset.get("SOPClassUID")
        source.ReferencedSOPInstanceUID = dataset.get("SOPInstanceUID")
        image_type = dataset.get("ImageType")
        dataset.ImageType = ["DERIVED", "SECONDARY", *([] if isinstance(image_type, str | None) else image_type[2:])]
        dataset.SourceImageSequence, dataset.DerivationDescription = [source], description
        dataset.SeriesInstanceUID = series_uid
        dataset.SeriesDescription = f"Synthetic {dataset.get('SeriesDescription') or ''}"[:64].rstrip()
        is_color = array.shape[-1] == 3
        if is_color != (self.band_count == 3) or "SOPClassUID" not in dataset:
            dataset.SOPClassUID = uid.SecondaryCaptureImageStorage
        dataset.file_meta = pydicom.dataset.FileMetaDataset()
        stored = array if is_color else _store_gray_values(dataset, array[..., 0], value_range)
        dataset.set_pixel_data(stored, "RGB" if is_color else "MONOCHROME2", 8 * stored.itemsize)
        dataset.preamble = None
        pydicom.dcmwrite(file, dataset, enforce_file_format=True)


def _read_rescale(dataset: Any, frame_count: int) -> np.ndarray:
    """Return the slope and the intercept of each frame, (frame_count, 2). Enhanced images have functional groups."""
    shared, by_frame = dataset.get("SharedFunctionalGroupsSequence"), dataset.get("PerFrameFunctionalGroupsSequence")
    rows = []
    for index in range(frame_count):
        groups = [*(by_frame or [])[index : index + 1], *(shared or [])]
        item = next((each for group in groups for each in group.get("PixelValueTransformationSequence", [])), dataset)
        rows.append([float(item.get("RescaleSlope") or 1), float(item.get("RescaleIntercept") or 0)])
    return np.array(rows)


def _find_padding(stored: np.ndarray, dataset: Any) -> np.ndarray:
    values = [dataset.get(keyword) for keyword in ("PixelPaddingValue", "PixelPaddingRangeLimit")]
    # Some scanners store a negative value as an unsigned one.
    bounds = np.array([value for value in values if isinstance(value, int)], int).astype(stored.dtype)
    return (stored >= bounds.min()) & (stored <= bounds.max()) if len(bounds) else np.zeros(1, bool)


def _remove_outdated_element(dataset: Any, element: Any) -> None:
    if element.is_private or element.keyword in _OUTDATED_KEYWORDS or "PaletteColor" in element.keyword:
        del dataset[element.tag]


def _store_gray_values(dataset: Any, values: np.ndarray, value_range: ValueRange) -> np.ndarray:
    """Return `values` in the 16 bits that CT and MR images require, and give `dataset` their rescale and window."""
    low, high = float(np.min(value_range.low)), float(np.max(value_range.high))
    slope, intercept = 1.0, 0.0
    if np.can_cast(values.dtype, np.uint16) or np.can_cast(values.dtype, np.int16):
        stored = values.astype(np.uint16 if values.dtype.kind == "u" else np.int16)
    else:
        slope, intercept, stored = (high - low) / 65535, low, ValueRange(low, high).convert_to_pixels(values)
    rescale = pydicom.Dataset()
    rescale.RescaleSlope, rescale.RescaleIntercept = map(pydicom.valuerep.format_number_as_ds, (slope, intercept))
    rescale.RescaleType = "US"
    dataset.update(rescale)
    for group in dataset.get("SharedFunctionalGroupsSequence", []):
        group.PixelValueTransformationSequence = [rescale]
    window = (low + high) / 2, max(high - low, 1.0)
    dataset.WindowCenter, dataset.WindowWidth = map(pydicom.valuerep.format_number_as_ds, window)
    return stored


def create_series_uid() -> str:
    """Return a new random UID."""
    return uid.generate_uid(prefix=None)


def read_description(path: Path) -> str:
    """Return the DerivationDescription of the DICOM file `path`."""
    return pydicom.dcmread(path, stop_before_pixels=True).get("DerivationDescription", "")
