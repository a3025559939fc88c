# The released code averages the two directions, so each weight is half of its option there.
model = dict(
    type="DCLGAN",
    generator=dict(type="ResNetGenerator"),
    discriminator=dict(type="PatchGANDiscriminator"),
    head=dict(type="PatchProjectionHead"),
    gan_loss=dict(type="SaturatingHingeGANLoss", weight=0.5),
    nce_loss=dict(type="PatchNCELoss", weight=1.0),
    identity_loss=dict(type="ReconstructionLoss", weight=0.5),
    channels=3,
)
