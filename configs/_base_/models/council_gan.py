# The released code's hyperparameters for male2female.
model = dict(
    type="CouncilGAN",
    num_members=4,
    generator=dict(type="CouncilGenerator"),
    discriminator=dict(type="MultiScaleDiscriminator"),
    council_discriminator=dict(type="CouncilDiscriminator"),
    gan_loss=dict(type="LeastSquaresGANLoss", weight=24.0, discriminator_weight=24.0),
    council_loss=dict(type="CouncilLoss", weight=4.0),
    council_start=10_000,
    alpha=0.71,
    focus_loss=dict(type="FocusLoss", size_weight=0.5, binary_weight=0.5, tv_weight=0.0),
    focus_start=50_000,
    channels=3,
)
