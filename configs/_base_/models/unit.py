model = dict(
    type="UNIT",
    generator=dict(type="MUNITGenerator", style_dim=0),
    discriminator=dict(type="MultiScaleDiscriminator", num_scales=3, padding_mode="reflect"),
    gan_loss=dict(type="LeastSquaresGANLoss", discriminator_weight=1.0),
    self_reconstruction_loss=dict(type="ReconstructionLoss", weight=10.0),
    cycle_loss=dict(type="ReconstructionLoss", weight=10.0),
    kl_weight=0.01,
    cycle_kl_weight=0.01,
    channels=3,
)
