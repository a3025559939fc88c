"""Generating the translations that metrics score and reports show."""

import zlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from i2i_zoo.models import Generator
from i2i_zoo.models.heads.focus import compute_mask_coverage
from i2i_zoo.runtime.tiling import select_tile_side, translate_in_tiles
from i2i_zoo.structures.pixels import convert_to_uint8, denormalize_pixels, normalize_pixels
from i2i_zoo.utils.seeding import Stream, derive_seed


def derive_image_seeds(seed: int, names: Sequence[str]) -> list[int]:
    """Return a seed for each image that depends only on `seed` and its name, not on its batch or process."""
    return [derive_seed(seed, Stream.EVALUATION, zlib.crc32(name.encode(errors="replace")))[0] for name in names]


def generate_outputs(
    members: Sequence[Generator], images: Tensor, seeds: Sequence[int], include_all_members: bool = False
) -> list[dict[str, Tensor]]:
    """Translate each image with the member and the noise that its seed selects, as `translate` does.

    Args:
        members: The generators. Seed s selects member `s % len(members)`.
        images: (N, C, H, W), in [-1, 1].
        seeds: One for each image.
        include_all_members: Also return `member`, the selected index; for a council, `members` and
            `member_masks`, (M, C, H, W) from all members with the same noise; and for a generator with noise,
            `resampled`, with other noise.

    Returns:
        For each image, a dict of uint8 (C, H, W) tensors: `output` and, from a focus head, `mask`.
    """
    member_indices = [seed % len(members) for seed in seeds]
    samples: list[dict[str, Tensor]] = [{} for _ in seeds]

    def generate_with_selected_members(seed_offset: int) -> Iterator[tuple[dict[str, Tensor], dict[str, Tensor]]]:
        for member in sorted(set(member_indices)):
            indices = [index for index, each in enumerate(member_indices) if each == member]
            subset = images if len(indices) == len(images) else images[indices]
            results = _generate_images(members[member], subset, [seeds[index] + seed_offset for index in indices])
            yield from zip((samples[index] for index in indices), results, strict=True)

    if include_all_members and len(members) > 1:
        by_image = zip(*(_generate_images(member, images, seeds) for member in members), strict=True)
        for sample, member, by_member in zip(samples, member_indices, by_image, strict=True):
            sample |= by_member[member]
            for key, stacked_key in (("output", "members"), ("mask", "member_masks")):
                if key in sample:
                    sample[stacked_key] = torch.stack([result[key] for result in by_member])
    else:
        for sample, result in generate_with_selected_members(0):
            sample |= result
    if include_all_members:
        for sample, member in zip(samples, member_indices, strict=True):
            sample["member"] = torch.tensor(member)
        for sample, result in generate_with_selected_members(1) if members[0].noise_dim else ():
            sample["resampled"] = result["output"]
    return samples


def _generate_images(generator: Generator, images: Tensor, seeds: Sequence[int]) -> list[dict[str, Tensor]]:
    def compute_signal(images: Tensor, seeds: Sequence[int]) -> Tensor:
        """Return the channels of the output followed by those of the mask, in [-1, 1]."""
        outputs, masks, _ = generator.translate(images, generator.create_seeded_noise(seeds, images))
        # Three masks are shown as red, green and blue.
        if masks is None:
            return outputs
        return torch.cat([outputs, 2 * (masks if masks.shape[1] == 3 else compute_mask_coverage(masks)) - 1], dim=1)

    def generate_in_tiles(image: Tensor, seed: int, tile: int) -> Tensor:
        def translate_tile(pixels: Tensor) -> Tensor:
            return compute_signal(normalize_pixels(pixels.to(image.device), image.dtype)[None], [seed])[0]

        output = translate_in_tiles(generator, translate_tile, denormalize_pixels(image, torch.uint16).cpu(), tile)
        return convert_to_uint8(output).to(image.device)

    if tile := select_tile_side(images.shape[2], images.shape[3]):
        results = [generate_in_tiles(image, seed, tile) for image, seed in zip(images, seeds, strict=True)]
    else:
        results = list(denormalize_pixels(compute_signal(images, seeds)))
    parts = (each.tensor_split([generator.out_channels]) for each in results)
    return [dict(output=output, mask=mask) if len(mask) else dict(output=output) for output, mask in parts]


def get_labeled_images(sample: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the (C, H, W) images of one result of `generate_outputs`, by their labels in reports."""
    images: dict[str, Tensor] = {label: sample[label] for label in ("output", "mask") if label in sample}
    for index, output in enumerate(sample.get("members", ())):
        images[f"member{index}"] = output
        if "member_masks" in sample:
            images[f"mask{index}"] = sample["member_masks"][index]
    return images
