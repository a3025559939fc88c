_base_ = [
    "../_base_/models/ugatit.py",
    "../_base_/datasets/unpaired.py",
    "../_base_/schedules/ugatit.py",
    "../_base_/runtime/default.py",
]

data_root = "data/selfie2anime"
# The crop is jittered throughout.
train_dataloader = dict(dataset=dict(late_pipeline=None))
