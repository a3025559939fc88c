model = dict(
    type="MUNIT",
    generator=dict(type="MUNITGenerator"),
    style_encoder=dict(type="ConvStyleEncoder"),
    discriminator=dict(type="MultiScaleDiscriminator", num_scales=3, padding_mode="reflect"),
    gan_loss=dict(type="LeastSquaresGANLoss", discriminator_weight=1.0),
    self_reconstruction_loss=dict(type="ReconstructionLoss", weight=10.0),
    cycle_loss=dict(type="ReconstructionLoss", weight=10.0),
    content_loss=dict(type="L1Loss", weight=1.0),
    style_loss=dict(type="L1Loss", weight=1.0),
    channels=3,
)
