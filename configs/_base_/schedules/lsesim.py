_base_ = "cut.py"

optim_wrapper = dict(
    generator=dict(optimizer=dict(lr=1e-4)),
    discriminator=dict(optimizer=dict(lr=1e-4)),
    head=dict(optimizer=dict(type="Adam", lr=1e-4, betas=(0.5, 0.999))),
)
