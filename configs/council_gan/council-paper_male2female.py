_base_ = [
    "../_base_/models/council_gan_paper.py",
    "../_base_/datasets/short_side.py",
    "../_base_/schedules/council_gan.py",
    "../_base_/runtime/default.py",
]

data_root = "data/male2female"
image_size = 256
# The paper's lambda 1; then its lambda 2, times a delta of 0.001 for the size.
model = dict(council_loss=dict(weight=0.2), focus_loss=dict(binary_weight=0.025, size_weight=0.025 * 0.001))
train_dataloader = dict(
    dataset=dict(pipeline=[dict(type="RandomFlip"), dict(type="ResizeShortSide"), dict(type="RandomCrop")]),
)
