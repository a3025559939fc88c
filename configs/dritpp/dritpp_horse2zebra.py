_base_ = [
    "../_base_/models/dritpp.py",
    "../_base_/datasets/unpaired.py",
    "../_base_/schedules/dritpp.py",
    "../_base_/runtime/default.py",
]

data_root = "data/horse2zebra"
# 216 px crops of 256 px images.
image_size = 216
train_dataloader = dict(
    dataset=dict(
        pipeline=[dict(type="Resize", ratio=256 / 216), dict(type="RandomCrop"), dict(type="RandomFlip")],
        late_pipeline=None,
    ),
)
