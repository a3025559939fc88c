_base_ = [
    "../_base_/models/council_gan.py",
    "../_base_/datasets/short_side.py",
    "../_base_/schedules/council_gan.py",
    "../_base_/runtime/default.py",
]

data_root = "data/glasses"
model = dict(
    council_loss=dict(weight=12.0),
    alpha=0.7,
    focus_loss=dict(size_weight=57.0, binary_weight=10.0, tv_weight=2.2),
    focus_start=15_000,
)
