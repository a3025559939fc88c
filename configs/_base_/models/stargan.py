model = dict(
    type="StarGAN",
    generator=dict(type="StarGANGenerator"),
    discriminator=dict(type="StarGANDiscriminator"),
    gan_loss=dict(type="WassersteinGANLoss"),
    penalty=dict(type="GradientPenalty", weight=10.0, reduction="sum"),
    domain_loss=dict(type="ClassificationLoss", weight=1.0),
    cycle_loss=dict(type="ReconstructionLoss", weight=10.0),
    generator_interval=5,
    channels=3,
)
