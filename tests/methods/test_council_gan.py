from collections import Counter

import pytest
import torch

from tests.helpers import MethodHarness
from tests.reference.council import Hyperparameters, PlainCouncil

GLASSES = "council_gan/council_glasses"
PIXEL_COUNT = 16 * 24


@pytest.mark.parametrize(
    ("config", "parameters"),
    [
        (GLASSES, Hyperparameters()),
        ("council_gan/council_male2female", Hyperparameters(council=4, size=0.5, binary=0.5, tv=0, alpha=0.71)),
        ("council_gan/council_selfie2anime", Hyperparameters(26, 1, council=6, size=0, binary=0, tv=0)),
        (
            "council_gan/council-paper_glasses",
            Hyperparameters(1, 1, 0.2, 0.2e-3 * PIXEL_COUNT, 0.2, 0, 0.8, paper=True),
        ),
        (
            "council_gan/council-paper_male2female",
            Hyperparameters(1, 1, 0.2, 0.025e-3 * PIXEL_COUNT, 0.025, 0, 0.8, paper=True),
        ),
    ],
)
def test_the_step_has_the_gradients_of_the_reference(config, parameters):
    harness = MethodHarness(config, **{"model.council_start": 1, "model.focus_start": 2})
    reference = PlainCouncil(harness.model.state_dict(), parameters)
    for iteration in range(4):
        harness.step(iteration, seed=iteration)
        torch.manual_seed(iteration)
        reference.step(*harness.images, lambda: torch.randn(2, 64, dtype=torch.float64), iteration >= 1, iteration >= 2)
        expected = {name: value.grad for name, value in reference.weights.items() if value.grad is not None}
        torch.testing.assert_close(harness.gradients, expected, rtol=1e-5, atol=1e-7)
    assert len(expected) == len(reference.weights)


@pytest.mark.parametrize("generator", ["CouncilGenerator", "ResNetGenerator"])
def test_each_loss_reaches_only_the_network_of_its_own_member(generator):
    harness, reached = MethodHarness("mixed/council-patchnce_selfie2anime", **{"model.generator.type": generator}), {}
    for key, optimizer in harness.optimizers.items():

        def record_update(loss, key=key, update_params=optimizer.update_params):
            harness.gradients.clear()
            update_params(loss)
            reached[key] = {".".join(name.split(".")[:2]) for name in harness.gradients}

        optimizer.update_params = record_update
    harness.step()
    assert len(reached) == 9
    for key, networks in reached.items():
        role, member = key.split(".")
        assert networks == {f"{role}s.{member}"} | ({f"contrasts.{member}"} if role == "generator" else set())


@pytest.mark.parametrize(("generator", "decoder_calls"), [("CouncilGenerator", 4), ("ITTRGenerator", 1)])
def test_no_work_is_repeated(generator, decoder_calls):
    harness, image_counts = MethodHarness(GLASSES, **{"model.generator.type": generator}), Counter()
    model = harness.model
    modules = dict(encoder=model.generator.stem, decoder=model.generator.to_image)
    for name, module in (
        modules | dict(council_discriminator=model.council_discriminators[0], discriminator=model.discriminators[0])
    ).items():
        module.register_forward_pre_hook(lambda _, inputs, name=name: image_counts.update({name: len(inputs[0])}))
    harness.step()
    # In batches of 2. The council discriminator scores its member, the two others, and its member again.
    assert image_counts == dict(encoder=2, decoder=2 * decoder_calls, council_discriminator=2 * 4, discriminator=2 * 3)


@pytest.mark.parametrize("overrides", [{"model.num_members": 1}, {"model.council_loss": None}])
def test_without_colleagues_there_is_no_council_term(overrides):
    harness = MethodHarness(GLASSES, **overrides)
    assert set(harness.step()) == {"discriminator", "gan", "focus"}
    assert not any("council" in name for name in harness.model.state_dict())
