# The recommended recipe as a council, which gives several outputs for one input. README.md has the results.
_base_ = "recommended.py"

model = dict(
    _delete_=True,
    type="CouncilGAN",
    num_members=2,
    generator=dict(_base_.model.generator, noise_dim=8),
    discriminator=_base_.model.discriminator,
    council_discriminator=dict(type="CouncilDiscriminator", width=16, num_layers=3, num_scales=1),
    gan_loss=_base_.model.gan_loss,
    # The ratio to the GAN loss of the released selfie2anime config.
    council_loss=dict(type="CouncilLoss", weight=0.23),
    council_start=200,
    focus_loss=None,
    nce_loss=_base_.model.nce_loss,
    head=_base_.model.head,
    losses=dict(diversity=dict(type="ModeSeekingLoss", weight=0.01, eps=0.01)),
    channels=3,
)
optim_wrapper = dict(council_discriminator=_base_.optim_wrapper.discriminator)
