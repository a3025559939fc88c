model = dict(
    type="CycleGAN",
    generator=dict(type="CycleGANGenerator"),
    discriminator=dict(type="CycleGANDiscriminator"),
    gan_loss=dict(type="LeastSquaresGANLoss"),
    cycle_loss=dict(type="ReconstructionLoss", weight=10.0),
    identity_loss=dict(type="ReconstructionLoss", weight=5.0),
    channels=3,
)
