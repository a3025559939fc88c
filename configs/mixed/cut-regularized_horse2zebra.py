# CUT with an identity L1 term, a perceptual term, lazy R1 and spectral normalization.
_base_ = "../cut/cut_horse2zebra.py"

model = dict(
    discriminator=dict(spectral_norm=True),
    losses=dict(
        identity=dict(type="L1Loss", inputs=["identity", "target"], weight=5.0),
        content=dict(
            type="PerceptualLoss",
            backbone=dict(type="FrozenBackbone", name="resnet18.a1_in1k", layers=[0, 1, 2]),
            inputs=["output", "source"],
        ),
    ),
    discriminator_losses=dict(r1=dict(type="R1Penalty", weight=1.0, interval=16)),
)
