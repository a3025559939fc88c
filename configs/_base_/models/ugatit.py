# The light form.
model = dict(
    type="UGATIT",
    generator=dict(type="UGATITGenerator"),
    discriminator=dict(
        type="CombinedDiscriminator",
        discriminators=[dict(type="UGATITDiscriminator", num_layers=5), dict(type="UGATITDiscriminator", num_layers=3)],
    ),
    gan_loss=dict(type="LeastSquaresGANLoss", discriminator_weight=1.0),
    cycle_loss=dict(type="ReconstructionLoss", weight=10.0),
    identity_loss=dict(type="ReconstructionLoss", weight=10.0),
    cam_weight=1000.0,
    channels=3,
)
