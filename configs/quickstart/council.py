# A small council learns to remove rings drawn on photographs, in minutes on a laptop. rings/README.md credits them.
_base_ = ["../_base_/models/council_gan.py", "../_base_/schedules/council_gan.py", "../_base_/runtime/default.py"]

data_root = "{{ fileDirname }}/rings"
image_size = 32

# norm_cfg=None: inpainted pixels must match the surrounding color, which instance norm removes from small crops.
model = dict(
    num_members=3,
    generator=dict(
        width=16,
        num_blocks=1,
        norm_cfg=None,
        act_cfg=dict(type="LeakyReLU", negative_slope=0.2),
        padding_mode="reflect",
        input_skip=True,
        noise_dim=8,
        noise_gain=0.05,
        focus=dict(type="FocusHead", num_masks=1),
        init="kaiming",
    ),
    discriminator=dict(width=32, num_layers=2, num_scales=1, init="kaiming"),
    council_discriminator=dict(width=8, num_layers=3, num_scales=1, init="kaiming"),
    gan_loss=dict(type="LogGANLoss"),
    council_loss=dict(weight=12.0),
    council_start=300,
    focus_loss=dict(size_weight=57.0, binary_weight=0.0),
    focus_start=300,
)
ema = True

train_dataloader = dict(
    batch_size=4,
    dataset=dict(type="UnpairedImages", pipeline=[dict(type="RandomCrop"), dict(type="RandomFlip")]),
)
val_dataloader = dict(dataset=dict(type="HeldOutImages"))
val_evaluator = dict(error=dict(type="PairedError"), edges=dict(type="EdgeCorrelation"))

train_cfg = dict(max_iters=2500, val_interval=250)
optim_wrapper = dict(
    generator=dict(optimizer=dict(lr=7e-4)),
    discriminator=dict(optimizer=dict(lr=3e-3)),
    council_discriminator=dict(optimizer=dict(lr=1e-3)),
)
param_scheduler = dict(_delete_=True, type="FlatThenLinearLR")
randomness = dict(seed=0)
