_base_ = [
    "../_base_/models/cut.py",
    "../_base_/datasets/horse2zebra.py",
    "../_base_/schedules/cut.py",
    "../_base_/runtime/default.py",
]

model = dict(generator=dict(type="ITTRGenerator"))
