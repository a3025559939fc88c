"""pytorch-fid's statistics files: an .npz archive with the mean `mu` and the covariance `sigma` of features."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch

from i2i_zoo.errors import UserError, create_missing_path_error
from i2i_zoo.evaluation.distances import Gaussian, compute_covariance_root
from i2i_zoo.utils.files import open_atomic

# A file without a `score_name` is pytorch-fid's.
_DEFAULT_SCORE_NAME = "fid"


def is_statistics_file(path: Path) -> bool:
    """Return whether `path` names a statistics file and not a directory of images. It need not exist."""
    return path.suffix == ".npz" and not path.is_dir()


def write_statistics(path: Path, gaussian: Gaussian, score_name: str, image_count: int, input_digest: str) -> None:
    """Write `gaussian` to `path`. pytorch-fid reads the file, and ignores the entries of the other arguments.

    Args:
        path: The file, which is replaced atomically.
        gaussian: Fitted to the features of the images.
        score_name: The Fréchet distance that these features belong to, such as "fid".
        image_count: The number of images.
        input_digest: Identifies the directory of the images, for the overwrite policy.
    """
    mu, sigma = gaussian.mean.numpy(), (gaussian.root.T @ gaussian.root).numpy()
    with open_atomic(path) as file:
        np.savez(file, mu=mu, sigma=sigma, score_name=score_name, image_count=image_count, input_digest=input_digest)


def read_statistics(path: Path, score_name: str, feature_count: int) -> tuple[Gaussian, int | None]:
    """Return the Gaussian in the file `path`, and the number of its images if the file records it.

    Raises:
        UserError: The file is invalid, or is not of the `feature_count` features of the score `score_name`.
    """
    arrays = _read_arrays(path)
    if not {"mu", "sigma"} <= arrays.keys():
        raise UserError(f"'{path}' is not a statistics file, because it lacks the array `mu` or `sigma`.")
    # The shapes cannot tell, because many networks have as many features as FID's.
    if (stored_name := str(arrays.get("score_name", _DEFAULT_SCORE_NAME))) != score_name:
        raise UserError(f"'{path}' holds the statistics for --metrics {stored_name}, not {score_name}.")
    mu, sigma = arrays["mu"], arrays["sigma"]
    if (mu.shape, sigma.shape) != ((feature_count,), (feature_count, feature_count)):
        raise UserError(
            f"'{path}' has a `mu` of shape {mu.shape} and a `sigma` of shape {sigma.shape}, "
            f"but {score_name} has {feature_count} features."
        )
    if not all(array.dtype.kind == "f" and np.isfinite(array).all() for array in (mu, sigma)):
        raise UserError(f"'{path}' has a `mu` or a `sigma` that is not all finite floating-point numbers.")
    mean, covariance = (torch.from_numpy(array.astype(np.float64)) for array in (mu, sigma))
    count = arrays.get("image_count", np.array(None)).tolist()
    return Gaussian(mean, compute_covariance_root(covariance)), count if isinstance(count, int) else None


def read_score_name(path: Path) -> str:
    """Return the name of the Fréchet distance whose statistics the file `path` holds."""
    return str(_read_arrays(path).get("score_name", _DEFAULT_SCORE_NAME))


def read_statistics_digest(path: Path) -> str | None:
    """Return the `input_digest` that `write_statistics` stored in `path`, or None for any other file."""
    try:
        return str(_read_arrays(path)["input_digest"])
    except (UserError, KeyError):
        return None


def _read_arrays(path: Path) -> dict[str, Any]:
    if not path.exists():
        raise create_missing_path_error("statistics file", path)
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            keys = "mu", "sigma", "score_name", "image_count", "input_digest"
            return {key: np.asarray(archive[key]) for key in keys if key in archive}
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        raise UserError(f"'{path}' is corrupt, or is not an .npz archive of numeric arrays.") from None
