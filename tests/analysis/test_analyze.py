from pathlib import Path

import pytest
import torch

from i2i_zoo.analysis.attention_maps import compute_attention_maps
from i2i_zoo.analysis.cost import count_macs, count_parameters
from i2i_zoo.models import CouncilGenerator, CycleGANGenerator, FullAttention, ITTRGenerator, ResNetGenerator
from tests.helpers import make_random_images, make_test_image, perturb_weights


@pytest.mark.parametrize(
    ("generator_class", "parameters", "macs"), [(CycleGANGenerator, 11.4, 56.8), (ResNetGenerator, 11.4, 64.1)]
)
def test_the_counts_are_those_of_ittrs_table_3(generator_class, parameters, macs):
    assert round(count_parameters(generator_class()) / 1e6, 1) == parameters
    assert count_macs(generator_class(), 256).layers / 1e9 == pytest.approx(macs, abs=0.06)


def test_ittrs_count_equals_its_sum_and_brackets_the_papers():
    cost, tokens, dim = count_macs(ITTRGenerator(), 256), 64 * 64, 256
    non_body_macs = 2 * 49 * 256**2 * 3 * 64 + 9 * (128**2 + 256**2) * 64 * 128 + 9 * (tokens + 128**2) * 128 * dim
    assert cost.layers == non_body_macs + 9 * tokens * ((3 + 2 + 8) * dim**2 + 9 * 5 * dim)
    assert cost.attention == 9 * 2 * tokens * 64 * dim
    assert cost.executed < cost.layers < 45.8e9 < cost.layers + cost.attention


def test_executed_macs_include_a_blocks_attention():
    block = dict(type="HybridPerceptionBlock", attention=dict(type=FullAttention))
    cost = count_macs(ITTRGenerator(block=block, width=2, num_blocks=1, upsample="bilinear"), 32)
    assert cost.attention == 2 * 64 * 64 * 8 and cost.executed == cost.layers + cost.attention


@pytest.mark.parametrize("generator_class", [ITTRGenerator, ResNetGenerator, CouncilGenerator])
def test_grad_cam_weighs_each_channel_by_the_effect_of_raising_it(generator_class):
    generator, x = perturb_weights(generator_class(width=4, num_blocks=2)).double(), make_random_images(1, 3, 12, 20)
    noise = generator.create_seeded_noise([0], x)

    def compute_change(shift):
        with generator.blocks[0].register_forward_hook(lambda _, __, output: output + shift[:, None, None]):
            return (generator(x, noise) - x).square().mean().detach()

    weights = torch.stack([compute_change(shift) - compute_change(-shift) for shift in 1e-6 * torch.eye(16).double()])
    expected = (weights[:, None, None] * generator.features(x, ["block1"], noise)[0][0]).sum(0).relu()
    grad_cams = compute_attention_maps(generator, x).grad_cams
    assert list(grad_cams) == ["block1", "block2"]
    torch.testing.assert_close(grad_cams["block1"], expected / expected.max(), rtol=0, atol=1e-4)


def test_a_head_depends_on_exactly_its_selected_tokens():
    generator, x, dpsa_inputs = ITTRGenerator(width=4, num_blocks=1, init="kaiming"), torch.randn(1, 3, 36, 64), []
    dpsa = generator.blocks[0].branches["attention"]
    dpsa.register_forward_hook(lambda _, inputs, output: dpsa_inputs.append(inputs[0]))
    (selection,) = compute_attention_maps(generator, x).selections.values()
    assert len(dpsa_inputs) == 1 and dpsa.selection_hook is None
    assert (selection == 2).sum((1, 2)).tolist() == [3 * 4] * 8 and (selection > 0).sum((1, 2)).tolist() == [
        3 * 16 + 4 * 6
    ] * 8
    tokens = dpsa_inputs[0].detach().clone().requires_grad_()
    # Head 5's output at the first token.
    has_gradient = torch.autograd.grad(dpsa(tokens)[0, 10:12, 0, 0].sum(), tokens)[0][0].any(0)
    assert has_gradient.flatten()[1:].equal((selection[5] == 2).flatten()[1:])


def test_the_command_counts_configs_and_draws_checkpoints(run_cli, run_cli_expect_error, trained_run, council_run):
    printed = run_cli("analyze", "council_gan/council_glasses", "lsesim/lsesim_cat2dog", "--image-size", 32)
    assert "4 x CouncilGenerator" in printed and "14,624,908" in printed and "FrozenBackbone" in printed
    make_test_image(50, 37).save("a.png")
    run_cli("analyze", trained_run, council_run, "--image", "a.png", "--out", "out")
    assert {path.name for path in Path("out").iterdir()} == {"grad_cam.png", "dpsa.png"}
    assert "needs trained weights" in run_cli_expect_error("analyze", "cut/cut_cat2dog", "--image", "a.png")
    assert "Unknown tap" in run_cli_expect_error("analyze", trained_run, "--image", "a.png", "--taps", "block7")
