# At the paper's batch size of 1, its batch norm equals AffineInstanceNorm.
model = dict(
    type="Pix2Pix",
    generator=dict(type="UNetGenerator", norm_cfg=dict(type="AffineInstanceNorm", init_std=0.02), dropout=0.5),
    discriminator=dict(type="CycleGANDiscriminator", norm_cfg=dict(type="AffineInstanceNorm", init_std=0.02)),
    gan_loss=dict(type="LogGANLoss"),
    reconstruction_loss=dict(type="L1Loss", weight=100.0),
    channels=3,
)
