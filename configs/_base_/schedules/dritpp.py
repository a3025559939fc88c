# As many steps as the released code's 1,200 epochs, which load two images of each domain for each one translated.
train_cfg = dict(max_epochs=600)
optim_wrapper = dict(
    generator=dict(optimizer=dict(type="Adam", lr=1e-4, betas=(0.5, 0.999), weight_decay=1e-4)),
    discriminator=dict(optimizer=dict(type="Adam", lr=1e-4, betas=(0.5, 0.999), weight_decay=1e-4)),
    content_discriminator=dict(
        optimizer=dict(type="Adam", lr=4e-5, betas=(0.5, 0.999), weight_decay=1e-4),
        clip_grad=dict(max_norm=5.0),
    ),
)
param_scheduler = dict(type="FlatThenLinearLR", flat=0.5)
