_base_ = [
    "../_base_/models/lsesim.py",
    "../_base_/datasets/horse2zebra.py",
    "../_base_/schedules/lsesim.py",
    "../_base_/runtime/default.py",
]

# The crop is jittered throughout.
train_dataloader = dict(dataset=dict(late_pipeline=None))
