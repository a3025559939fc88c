_base_ = [
    "../_base_/models/stargan.py",
    "../_base_/datasets/short_side.py",
    "../_base_/schedules/stargan.py",
    "../_base_/runtime/default.py",
]

data_root = "data/male2female"
# An item has two images, so a step has the released code's 16. On CelebA this is its central crop of 178 pixels.
_pipeline = [dict(type="ResizeShortSide"), dict(type="CenterCrop"), dict(type="RandomFlip")]
train_dataloader = dict(batch_size=8, dataset=dict(pipeline=_pipeline))
