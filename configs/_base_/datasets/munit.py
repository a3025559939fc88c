# The preprocessing of UNIT, MUNIT and I2ISA, which keeps the aspect ratio.
_base_ = "short_side.py"

image_size = 256
train_dataloader = dict(
    batch_size=1,
    dataset=dict(pipeline=[dict(type="RandomFlip"), dict(type="ResizeShortSide"), dict(type="RandomCrop")]),
)
