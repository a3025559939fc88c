model = dict(
    type="LSeSim",
    generator=dict(type="ResNetGenerator"),
    discriminator=dict(type="PatchGANDiscriminator"),
    # relu3_1, relu4_1 and relu4_3.
    backbone=dict(type="FrozenBackbone", name="vgg16.tv_in1k", layers=["features.11", "features.18", "features.22"]),
    head=dict(type="SpatialCorrelationHead", learned=True, window=32),
    gan_loss=dict(type="LeastSquaresGANLoss"),
    structure_loss=dict(type="SpatialCorrelationLoss", weight=10.0),
    filter_loss=dict(type="SpatialContrastLoss"),
    channels=3,
)
