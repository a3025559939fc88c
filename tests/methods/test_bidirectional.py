"""The steps of U-GAT-IT and DCLGAN, against their equations."""

import copy

import pytest
import torch
import torch.nn.functional as F

from i2i_zoo.errors import UserError
from i2i_zoo.models.methods import base
from tests.helpers import MethodHarness

UGATIT, DCLGAN = "ugatit/ugatit-light_selfie2anime", "dclgan/dclgan_horse2zebra"
ITTR = {"model.generator.type": "ITTRGenerator"}
# A learning rate of 0 keeps the discriminators that score the generators equal to those of the reference.
CONSTANT_DISCRIMINATORS = {"optim_wrapper.discriminator.optimizer.lr": 0.0}


@pytest.fixture(params=[10**9, 0], ids=["one_backward", "split_backward"])
def split_threshold(request, monkeypatch):
    monkeypatch.setattr(base, "_MIN_PIXELS_TO_SPLIT_BACKWARD", request.param)


def assert_step_has_losses(harness, compute_losses):
    """`compute_losses(model, index, source, target)` gives the expected losses of the generator at `index`."""
    # Evaluation mode keeps the estimates of the spectral norms constant.
    reference, (a, b) = copy.deepcopy(harness.model.eval()), harness.images
    forward, reverse = compute_losses(reference, 0, a, b), compute_losses(reference, 1, b, a)
    expected = {name: forward[name] + reverse[name] for name in forward}
    for role, modules in reference.optimized().items():
        total = sum(loss for name, loss in expected.items() if (name == "discriminator") == (role == "discriminator"))
        total.backward(inputs=[p for module in modules for p in module.parameters()], retain_graph=True)
    torch.testing.assert_close(harness.step(), expected)
    torch.testing.assert_close(harness.gradients, {name: p.grad for name, p in reference.named_parameters()})


@pytest.mark.parametrize("overrides", [{}, ITTR, {"model.identity_loss": None}], ids=["default", "ittr", "no_identity"])
def test_ugatit_has_the_losses_and_gradients_of_its_equations(split_threshold, overrides):
    def compute_losses(model, index, source, target):
        generator, inverse = model.generators[index], model.generators[1 - index]
        classifier = model.classifiers[index] if overrides is ITTR else generator.cam.classifier

        def compute_gan_loss(image, label):
            outputs = [part.compute_outputs(image) for part in model.discriminators[index].parts]
            return sum((x - label).square().mean() for each in outputs for x in (each.logits[0], each.cam_logits[0]))

        def compute_cam_loss(image, label):
            (x,) = generator.features(image, ["block1"])
            logits = torch.stack([x.mean((2, 3)) @ classifier.weight[0], x.amax((2, 3)) @ classifier.weight[1]])
            return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, label))

        fake = generator(source)
        return dict(
            discriminator=compute_gan_loss(fake, 0) + compute_gan_loss(target, 1),
            gan=compute_gan_loss(fake, 1),
            cycle=10 * F.l1_loss(inverse(fake), source),
            cam=1000 * (compute_cam_loss(source, 1) + compute_cam_loss(target, 0)),
        ) | ({} if "model.identity_loss" in overrides else dict(identity=10 * F.l1_loss(generator(target), target)))

    assert_step_has_losses(MethodHarness(UGATIT, **CONSTANT_DISCRIMINATORS, **overrides), compute_losses)


def test_ugatit_clamps_rho_after_its_update():
    harness = MethodHarness(UGATIT, **{"optim_wrapper.generator.optimizer.lr": 2.0})
    harness.step()
    values = torch.cat([value for name, value in harness.model.named_parameters() if name.endswith("rho")])
    assert set(values.tolist()) == {0, 1}


@pytest.mark.parametrize(("batch_negatives", "generator"), [(True, {}), (False, ITTR)])
def test_dclgan_has_the_losses_and_gradients_of_its_equations(split_threshold, batch_negatives, generator):
    def compute_losses(model, index, source, target):
        def embed_all_patches(domain, image):
            maps = model.generators[domain].features(image, ["down1", "down2", "block1"])
            return [mlp(x.flatten(2).mT) for mlp, x in zip(model.contrasts[domain].head.mlps, maps, strict=True)]

        fake, nce = model.generators[index](source), []
        for query, key in zip(embed_all_patches(1 - index, fake), embed_all_patches(index, source), strict=True):
            for q, k in [(query.flatten(0, 1), key.flatten(0, 1))] if batch_negatives else zip(query, key, strict=True):
                logits = F.normalize(q) @ F.normalize(k).detach().T / 0.07
                nce.append(F.cross_entropy(logits, torch.arange(len(q))))
        fake_logits, real_logits = (model.discriminators[index](image)[0] for image in (fake, target))
        assert fake_logits.min() < 1 < fake_logits.max()
        return dict(
            discriminator=((1 + fake_logits).relu().mean() + (1 - real_logits).relu().mean()) / 2,
            gan=(1 - fake_logits).relu().mean() / 2,
            nce=torch.stack(nce).mean(),
            identity=F.l1_loss(model.generators[index](target), target) / 2,
        )

    # The head samples every patch of these small maps, so their order does not matter.
    overrides = {"model.batch_negatives": batch_negatives, "model.head.dim": 6, "model.head.num_patches": 1000}
    harness = MethodHarness(DCLGAN, **CONSTANT_DISCRIMINATORS, **overrides, **generator)
    for discriminator in harness.model.discriminators:
        torch.nn.init.ones_(discriminator.logits.bias)
    assert_step_has_losses(harness, compute_losses)


@pytest.mark.parametrize("config", [UGATIT, DCLGAN])
def test_terms_give_the_same_gradients_with_a_split_backward_pass(monkeypatch, config):
    terms = {
        "model.losses": dict(
            output=dict(type="L2Loss"),
            identity=dict(type="L2Loss", inputs=["identity", "target"]),
            both=dict(type="L2Loss", inputs=["identity", "output"]),
        ),
        "model.discriminator_losses": dict(gp=dict(type="GradientPenalty")),
    }
    results = []
    for threshold in (10**9, 0):
        monkeypatch.setattr(base, "_MIN_PIXELS_TO_SPLIT_BACKWARD", threshold)
        torch.manual_seed(0)
        harness = MethodHarness(config, **terms)
        results.append((harness.step(), harness.gradients))
    torch.testing.assert_close(*results)


def test_dclgans_heads_have_adams_defaults():
    harness = MethodHarness(DCLGAN)
    generator_group, head_group = harness.optimizers["generator"].optimizer.param_groups
    assert (generator_group["lr"], *generator_group["betas"]) == (2e-4, 0.5, 0.999)
    assert (head_group["lr"], *head_group["betas"]) == (1e-3, 0.9, 0.999)
    assert set(head_group["params"]) == set(harness.model.contrasts.parameters())


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("paramwise_cfg.custom_keys.contrasts.betas", 0.9, "betas must be two numbers"),
        ("paramwise_cfg.custom_keys.contrasts.betas", (0.9, 1), "betas must be two numbers"),
        ("optimizer", dict(type="SGD", lr=0.1), "the optimizer has no betas"),
    ],
)
def test_invalid_betas_of_a_custom_key_are_named(key, value, message):
    with pytest.raises(UserError, match=message):
        MethodHarness(DCLGAN, **{f"optim_wrapper.generator.{key}": value})
