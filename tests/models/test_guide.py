"""BackboneGuide and StructureLoss."""

from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from i2i_zoo.models import ITTRGenerator, StructureLoss
from tests.helpers import (
    METHODS,
    SMALL_BACKBONE,
    SMALL_GUIDE,
    load_checkpoint_weights,
    make_random_images,
    make_test_image,
    train_small,
)


def test_the_guide_changes_the_output_but_no_default_tap():
    generator = ITTRGenerator(width=4, num_blocks=3, guide=SMALL_GUIDE, init="kaiming").double()
    image = make_random_images(2, 3, 12, 20)
    guided = generator.run(image, taps=generator.default_taps)
    generator.guide = None
    unguided = generator.run(image, taps=generator.default_taps)
    torch.testing.assert_close(guided.taps, unguided.taps, rtol=0, atol=0)
    assert (guided.image - unguided.image).abs().mean() > 0.01


@pytest.mark.parametrize("method", METHODS)
def test_a_guided_generator_keeps_its_encoder_and_translates_without_its_file(run_cli, data_root, method):
    torch.save(weights := timm.create_model("test_vit").state_dict(), "vit.pth")
    guide = SMALL_GUIDE | dict(encoder_pretrained=True, encoder_weights="vit.pth")
    train_small(METHODS[method], data_root, ema=True, **{"model.generator.guide": guide})
    name, state = "blocks.1.attn.qkv.weight", load_checkpoint_weights("run")
    assert torch.equal(state[f"generators_ema.0.guide.encoder.network.model.{name}"], weights[name])
    Path("vit.pth").unlink()
    make_test_image(75, 41).save("in.png")
    run_cli("translate", "run", "in.png", "out.png", "--tile", 32, "--size", "native")
    assert Image.open("out.png").size == (75, 41)


def test_the_structure_loss_compares_cosine_similarities():
    loss = StructureLoss(SMALL_BACKBONE, weight=3).double()
    images, distances = make_random_images(2, 2, 3, 16, 24), []
    for feature_maps in zip(*map(loss.backbone, images), strict=True):
        vectors = np.stack([each.flatten(2).numpy() for each in feature_maps])
        vectors /= np.linalg.norm(vectors, axis=2, keepdims=True)
        distances.append(np.abs(np.diff(np.einsum("incp,incq->inpq", vectors, vectors), axis=0)).mean())
    assert loss(*images).item() == pytest.approx(3 * np.mean(distances), rel=1e-9)
