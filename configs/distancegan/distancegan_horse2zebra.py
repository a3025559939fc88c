_base_ = [
    "../_base_/models/distancegan.py",
    "../_base_/datasets/horse2zebra.py",
    "../_base_/schedules/cut.py",
    "../_base_/runtime/default.py",
]

train_cfg = dict(max_epochs=200)
# The distance loss needs two images. The crop is jittered throughout.
train_dataloader = dict(batch_size=2, dataset=dict(late_pipeline=None))
