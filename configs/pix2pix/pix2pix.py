# Translates A into B, in the directory that --data-root names.
_base_ = [
    "../_base_/models/pix2pix.py",
    "../_base_/datasets/paired.py",
    "../_base_/schedules/cut.py",
    "../_base_/runtime/default.py",
]

train_cfg = dict(max_epochs=200)
