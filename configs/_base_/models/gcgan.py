model = dict(
    type="GcGAN",
    generator=dict(type="CycleGANGenerator", num_blocks=6, init="xavier"),
    discriminator=dict(type="CycleGANDiscriminator", init="xavier"),
    gan_loss=dict(type="LeastSquaresGANLoss"),
    geometry_loss=dict(type="GeometryConsistencyLoss", weight=20.0, transform="rotation"),
    identity_loss=dict(type="L1Loss", weight=5.0),
    channels=3,
)
