train_cfg = dict(max_iters=1_000_000)
optim_wrapper = dict(
    generator=dict(optimizer=dict(type="Adam", lr=1e-4, betas=(0.5, 0.999), weight_decay=1e-4)),
    discriminator=dict(optimizer=dict(type="Adam", lr=1e-4, betas=(0.5, 0.999), weight_decay=1e-4)),
)
param_scheduler = dict(type="StepLR", step_size=100_000, gamma=0.5)
