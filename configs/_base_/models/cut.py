model = dict(
    type="CUT",
    generator=dict(type="ResNetGenerator"),
    discriminator=dict(type="PatchGANDiscriminator"),
    head=dict(type="PatchProjectionHead"),
    gan_loss=dict(type="LeastSquaresGANLoss"),
    nce_loss=dict(type="PatchNCELoss"),
    channels=3,
)
