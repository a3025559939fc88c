train_cfg = dict(max_iters=1_000_000)
optim_wrapper = dict(
    generator=dict(optimizer=dict(type="Adam", lr=1e-4, betas=(0.5, 0.999), weight_decay=1e-4)),
    discriminator=dict(optimizer=dict(type="Adam", lr=1e-4, betas=(0.5, 0.999), weight_decay=1e-4)),
)
param_scheduler = dict(type="FlatThenLinearLR", flat=0.5)
