_base_ = [
    "../_base_/models/dclgan.py",
    "../_base_/datasets/horse2zebra.py",
    "../_base_/schedules/cut.py",
    "../_base_/runtime/default.py",
]

# The projection heads have Adam's default learning rate, 1e-3, and its default betas.
optim_wrapper = dict(
    generator=dict(paramwise_cfg=dict(custom_keys=dict(contrasts=dict(lr_mult=5, betas=(0.9, 0.999)))))
)
