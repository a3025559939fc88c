_base_ = [
    "../_base_/models/munit.py",
    "../_base_/datasets/munit.py",
    "../_base_/schedules/munit.py",
    "../_base_/runtime/default.py",
]

data_root = "data/horse2zebra"
model = dict(
    generator=dict(attention=dict(type="SAGANAttention")),
    discriminator=dict(attention=dict(type="SAGANAttention")),
)
