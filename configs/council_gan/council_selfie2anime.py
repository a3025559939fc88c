_base_ = [
    "../_base_/models/council_gan.py",
    "../_base_/datasets/short_side.py",
    "../_base_/schedules/council_gan.py",
    "../_base_/runtime/default.py",
]

data_root = "data/selfie2anime"
model = dict(
    gan_loss=dict(weight=26.0, discriminator_weight=1.0),
    council_loss=dict(weight=6.0),
    council_start=1_000,
    alpha=0.7,
    focus_loss=None,
)
