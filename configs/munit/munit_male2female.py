_base_ = [
    "../_base_/models/munit.py",
    "../_base_/datasets/munit.py",
    "../_base_/schedules/munit.py",
    "../_base_/runtime/default.py",
]

data_root = "data/male2female"
