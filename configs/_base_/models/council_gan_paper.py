# Council-GAN as its paper describes it. Each task sets the weights of the council and focus losses.
_base_ = "council_gan.py"

model = dict(
    generator=dict(focus=dict(type="FocusHead", num_masks=1)),
    gan_loss=dict(weight=1.0, discriminator_weight=1.0),
    council_loss=dict(form=dict(type="LogGANLoss"), sum_colleagues=True, match_window=None),
    alpha=0.8,
    shared_noise=False,
    discriminator_steps=None,
    focus_loss=dict(size_by_pixels=True),
    focus_start=10_000,
)
