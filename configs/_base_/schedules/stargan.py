# The learning rate is constant: the released code's decay lowers it by 0.1% in all.
train_cfg = dict(max_iters=200_000)
optim_wrapper = dict(
    generator=dict(optimizer=dict(type="Adam", lr=1e-4, betas=(0.5, 0.999))),
    discriminator=dict(optimizer=dict(type="Adam", lr=1e-4, betas=(0.5, 0.999))),
)
