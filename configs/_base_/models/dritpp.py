model = dict(
    type="DRIT",
    generator=dict(type="DRITGenerator"),
    style_encoder=dict(type="VariationalStyleEncoder"),
    discriminator=dict(
        type="MultiScaleDiscriminator",
        num_scales=3,
        padding_mode="reflect",
        act_cfg=dict(type="LeakyReLU", negative_slope=0.01),
    ),
    content_discriminator=dict(type="ContentDiscriminator"),
    gan_loss=dict(type="LogGANLoss", discriminator_weight=1.0),
    self_reconstruction_loss=dict(type="ReconstructionLoss", weight=10.0),
    cycle_loss=dict(type="ReconstructionLoss", weight=10.0),
    style_loss=dict(type="L1Loss", weight=10.0),
    mode_seeking_loss=dict(type="ModeSeekingLoss", weight=1.0),
    channels=3,
)
