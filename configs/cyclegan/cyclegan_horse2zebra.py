_base_ = [
    "../_base_/models/cyclegan.py",
    "../_base_/datasets/horse2zebra.py",
    "../_base_/schedules/cut.py",
    "../_base_/runtime/default.py",
]

# 100 epochs at the full learning rate, then 100 of linear decay. The crop is jittered throughout.
train_cfg = dict(max_epochs=200)
train_dataloader = dict(dataset=dict(late_pipeline=None))
