# The networks are those of the first PyTorch CycleGAN, with zero padding and affine norms.
_norm = dict(type="AffineInstanceNorm", init_std=0.02)
model = dict(
    type="DistanceGAN",
    generator=dict(
        type="CycleGANGenerator",
        padding_mode="zeros",
        norm_cfg=_norm,
        block=dict(type="ResidualBlock", padding_mode="zeros", norm_cfg=_norm),
    ),
    discriminator=dict(type="CycleGANDiscriminator", norm_cfg=_norm),
    gan_loss=dict(type="LeastSquaresGANLoss"),
    distance_loss=dict(type="DistanceLoss", weight=1.0),
    channels=3,
)
