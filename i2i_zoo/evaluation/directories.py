"""Scoring a directory of images, whatever made them."""

import copy
import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from i2i_zoo.data.calibration import calibrate_domains
from i2i_zoo.data.domains import Domain
from i2i_zoo.errors import UserError
from i2i_zoo.evaluation import statistics
from i2i_zoo.evaluation.base import DistributionMetric, Metric, count_real_images
from i2i_zoo.evaluation.directory_images import DirectoryImages, MatchedFiles
from i2i_zoo.evaluation.feature_cache import use_feature_cache
from i2i_zoo.evaluation.frechet import NetworkDistance
from i2i_zoo.evaluation.references import find_training_directory, score_items, score_references
from i2i_zoo.evaluation.selection import DEFAULT_SCORES, build_metrics
from i2i_zoo.structures.domains import DomainSpec, create_domain_specs
from i2i_zoo.structures.pixels import WHITE_16, PerDomain, ValueRange, parse_channel_pair
from i2i_zoo.utils.overwriting import check_replaceable, compute_digest
from i2i_zoo.utils.paths import describe_path, shorten_absolute_path

OptionalPath = str | Path | None
# How `test`, CUT, CycleGAN and pix2pix name the copies of the inputs that they write beside their outputs.
_INPUT_COPY = re.compile(r"(^|/)(input|real_[AB])/|_real(_[AB])?\.png$")
# The directories of the target domain. The first that is given determines the value range of all.
_TARGET_KEYS = "truth", "real", "outputs", "real_train"
# The `value_range` that reads any file as a picture. Statistics files need it too, since they store no value range.
_AS_PICTURES = dict(dtype=None)


def score_directory(
    outputs: str | Path,
    real: OptionalPath = None,
    source: OptionalPath = None,
    truth: OptionalPath = None,
    *,
    real_train: OptionalPath = None,
    metrics: Sequence[str] | None = None,
    options: Mapping[str, Any] = {},
    image_size: int | None = None,
    channels: PerDomain = 3,
    value_range: Sequence[float] | None = None,
    white_level: int | None = None,
    references: bool = True,
    cache: bool = True,
) -> dict[str, Any]:
    """Score the images in and below the directory `outputs`.

    Each directory may instead be a pattern with one `*`, such as "images/*_fake_B.png". Images then pair by that part.

    Args:
        outputs: The translations.
        real: A directory of real images of the target domain, or an .npz file of their statistics.
        source: A directory with the input of each output, under the same name in any format.
        truth: Likewise, with the true translation of each.
        real_train: A directory of the target domain's training images. None looks for one beside `real`.
        metrics: The names of the scores. None takes the default ones of `real`, `source` and `truth`.
        options: Arguments of the metrics by `NAME.PARAMETER`, such as "fid.weights".
        image_size: Resize all images to this square first, bicubically.
        channels: The band count of all images, or a pair for `source` and the others.
        value_range: The values that are black and white in all directories except `source`. None detects them from
            `truth`, `real` or else `outputs`. If any of them holds pictures or statistics, all are read as pictures.
        white_level: The 16-bit value that is white. None detects each directory's, as training does.
        references: Whether to also score the untranslated inputs and the training images.
        cache: Whether to use the disk cache for the features of all images except the outputs.

    Returns:
        The scores by name and, under "protocol", the settings, the image counts and the reference rows.
    """
    arguments = dict(outputs=outputs, real=real, source=source, truth=truth, real_train=real_train)
    paths = {key: Path(value).expanduser() for key, value in arguments.items() if value is not None}
    if "real_train" in paths and not (references and "real" in paths):
        raise UserError("--real-train gives a reference row, so it needs --real and excludes --no-references.")
    statistics_path = paths["real"] if "real" in paths and statistics.is_statistics_file(paths["real"]) else None
    if metrics is None:
        defaults = DEFAULT_SCORES | (
            dict(real=[statistics.read_score_name(statistics_path)]) if statistics_path else {}
        )
        metrics = [name for key in paths for name in defaults.get(key, ())]
    if not metrics:
        raise UserError("There is nothing to compare the outputs with. Give --real, --source or --truth.")
    source_channels, target_channels = parse_channel_pair(channels)
    open_target = partial(_open_domain, white_level=white_level, channels=target_channels)
    shared_range: Any = _AS_PICTURES if statistics_path and value_range is None else value_range
    keys = [key for key in _TARGET_KEYS if key in paths and paths[key] is not statistics_path]
    domains = {key: open_target(paths[key], value_range=shared_range) for key in keys}
    # Equal values must give equal pixels in all of these directories.
    units = {key: _get_units(domain) for key, domain in domains.items()}
    shared_range = units[keys[0]] if all(units.values()) else _AS_PICTURES
    stale_keys = [key for key in keys if units[key] not in (None, shared_range)]
    domains |= {key: open_target(paths[key], value_range=shared_range) for key in stale_keys}
    if "source" in paths:
        domains["source"] = _open_domain(paths["source"], white_level, source_channels)
        domains["inputs"] = copy.copy(domains["source"])
        domains["inputs"].spec = _select_input_spec(domains["source"].spec, domains["outputs"].spec)
    built = build_metrics(metrics, options, paths.keys())
    real_images = DirectoryImages(domains["real"], image_size) if "real" in domains else None
    images = DirectoryImages(domains["outputs"], image_size, _select_paired(domains, built), real_images)
    _warn_if_inputs_included(images)
    images.check_pairs()
    if real_images and any(isinstance(metric, DistributionMetric) for metric in built):
        if not image_size:
            _warn_if_sizes_differ(domains["outputs"], domains["real"])
        if references and "real_train" not in paths and (found := find_training_directory(paths["real"])):
            paths["real_train"] = found
            with suppress(UserError):  # The directory holds no images.
                domains["real_train"] = open_target(found, value_range=shared_range)

    with use_feature_cache(cache):
        for metric in built:
            if statistics_path and isinstance(metric, DistributionMetric):
                _load_statistics(metric, statistics_path)
            else:
                metric.prepare(images)
    scores, output_count = score_items(built, images)
    with use_feature_cache(cache):
        reference_entries = _score_reference_rows(built, domains if references else {}, images, output_count)
    protocol = dict(
        command="score",
        **{key: describe_path(paths[key]) if key in paths else None for key in arguments},
        **({"value_range": _get_units(domains["outputs"])} if domains["outputs"].spec.has_units else {}),
        image_size=image_size,
        options={key: shorten_absolute_path(each) for key, each in options.items()},
        num_outputs=output_count,
        num_real=count_real_images(built) or None,
    )
    return scores | dict(protocol=protocol | reference_entries)


def save_statistics(
    directory: str | Path,
    path: str | Path,
    *,
    metric: str = "fid",
    options: Mapping[str, Any] = {},
    image_size: int | None = None,
    channels: PerDomain = 3,
    white_level: int | None = None,
    cache: bool = True,
    overwrite: bool = False,
) -> int:
    """Write the mean and the covariance of the features of a directory's images, in pytorch-fid's format.

    Args:
        directory: The images, which are usually real ones.
        path: The .npz file, which `score_directory` takes as `real`. An existing one must be of the same directory.
        metric: "fid" or "frechet_BACKBONE", which selects the features.
        options: As for `score_directory`.
        image_size: As for `score_directory`.
        channels: As for `score_directory`.
        white_level: As for `score_directory`.
        cache: Whether to use the disk cache for the features.
        overwrite: Whether `path` may replace any file.

    Returns:
        The number of images.
    """
    directory, path = Path(directory).expanduser(), Path(path).expanduser()
    if not statistics.is_statistics_file(path):
        raise UserError(f"The statistics are written as a NumPy archive, so '{path}' must be a file that ends in .npz.")
    domain = _open_domain(directory, white_level, parse_channel_pair(channels)[1], _AS_PICTURES)
    images = DirectoryImages(domain, image_size)
    digest = compute_digest(names=[directory.resolve(), metric, image_size])
    check_replaceable(path, digest, statistics.read_statistics_digest, overwrite)
    distance = _check_frechet_only(*build_metrics([metric], options, ["real", "source", "truth"]))
    with use_feature_cache(cache):
        distance.prepare(DirectoryImages(images.source, image_size, real=images))
    statistics.write_statistics(path, distance.real_gaussian, distance.names[0], distance.real_count, digest)
    return distance.real_count


def _open_domain(directory: Path, white_level: int | None, channels: int = 3, value_range: Any = None) -> Domain:
    is_pattern = directory.name.count("*") == 1 and not directory.exists()
    spec, _ = create_domain_specs(channels, WHITE_16 if white_level is None else white_level, value_range=value_range)
    domain = (MatchedFiles if is_pattern else Domain)(directory, spec)
    calibrate_domains([domain], value_range, white_level is not None)
    domain.read_first_valid(0, domain.read_pixels)
    if white_level is None and (level := domain.spec.white_level) < WHITE_16:
        warnings.warn(f"White is {level} in the 16-bit images of '{directory}' (--white-level).", stacklevel=1)
    return domain


def _get_units(domain: Domain) -> Any:
    return domain.spec.describe_values() if domain.spec.has_units else None


def _select_input_spec(source: DomainSpec, target: DomainSpec) -> DomainSpec:
    """Return the spec of untranslated inputs: `source`, with the value range of `target` where that applies to them."""
    if not source.has_units or source.channels != target.channels:
        return source
    if target.has_units:
        return target if source.band_count == target.band_count else source
    # The bounds are percentiles, so the spec keeps its units, which clip any outliers.
    is_like_pictures = np.min(source.value_range.low) >= 0 and np.max(source.value_range.high) <= 1
    return replace(source, value_range=ValueRange(0, 1)) if is_like_pictures else source


def _select_paired(domains: Mapping[str, Domain], metrics: Sequence[Metric]) -> dict[str, Domain]:
    """Return the domains in which `metrics` need a counterpart of each image."""
    return {key: domains[key] for key in ("source", "truth") if any(getattr(each, f"needs_{key}") for each in metrics)}


def _warn_if_inputs_included(outputs: DirectoryImages) -> None:
    copies = [name for name in outputs.names.values() if _INPUT_COPY.search(name.as_posix())]
    if 0 < len(copies) < len(outputs):
        warnings.warn(
            f"{len(copies)} of the outputs, such as '{copies[0]}', are named like inputs. Give the subdirectory that "
            "holds only outputs, or a quoted pattern such as 'DIR/*_fake_B.png'.",
            stacklevel=1,
        )


def _warn_if_sizes_differ(outputs: Domain, real: Domain) -> None:
    """Warn if the first outputs have one size, which none of the first real images has."""

    def list_sizes(domain: Domain) -> set[str]:
        images = (domain.read_first_valid(index, domain.read_pixels) for index in range(min(len(domain), 4)))
        return {f"{pixels.shape[1]}x{pixels.shape[0]}" for pixels in images}

    output_sizes, real_sizes = list_sizes(outputs), list_sizes(real)
    if len(output_sizes) == 1 and not output_sizes & real_sizes:
        warnings.warn(
            f"The first outputs are {min(output_sizes)} pixels, but a real image is {min(real_sizes)}. Distances also "
            "measure a difference in resolution, which --image-size removes.",
            stacklevel=1,
        )


def _check_frechet_only(metric: Metric) -> NetworkDistance:
    if not isinstance(metric, NetworkDistance) or metric.kinds != ("frechet",):
        name = next(name for name in metric.names if not name.startswith(("fid", "frechet_")))
        raise UserError(f"An .npz file holds statistics only for fid or frechet_BACKBONE. '{name}' needs the images.")
    return metric


def _load_statistics(metric: Metric, path: Path) -> None:
    distance = _check_frechet_only(metric)
    distance.real_gaussian, count = statistics.read_statistics(
        path, distance.names[0], feature_count=distance.probe_features.shape[1]
    )
    distance.real_count = count or 0


def _score_reference_rows(
    metrics: Sequence[Metric], domains: Mapping[str, Domain], outputs: DirectoryImages, output_count: int
) -> dict[str, Any]:
    inputs = training_images = None
    if "inputs" in domains:
        paired = _select_paired(domains, [metric for metric in metrics if metric.scores_inputs])
        inputs = DirectoryImages(domains["inputs"], outputs.image_size, paired).select_like(outputs)
    if "real_train" in domains:
        domains["real_train"].subsample_paths(output_count)
        training_images = DirectoryImages(domains["real_train"], outputs.image_size)
    messages: list[str] = []
    entries = score_references(metrics, inputs, training_images, messages)
    for message in messages:
        warnings.warn(message, stacklevel=1)
    return entries
