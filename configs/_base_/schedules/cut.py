train_cfg = dict(max_epochs=400)
optim_wrapper = dict(
    generator=dict(optimizer=dict(type="Adam", lr=2e-4, betas=(0.5, 0.999))),
    discriminator=dict(optimizer=dict(type="Adam", lr=2e-4, betas=(0.5, 0.999))),
)
param_scheduler = dict(type="FlatThenLinearLR", flat=0.5)
