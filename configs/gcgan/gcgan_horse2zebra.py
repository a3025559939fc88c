_base_ = [
    "../_base_/models/gcgan.py",
    "../_base_/datasets/horse2zebra.py",
    "../_base_/schedules/cut.py",
    "../_base_/runtime/default.py",
]

model = dict(share_generator=False)
train_cfg = dict(max_epochs=200)
# The released script divides a batch of 12 among four GPUs. The crop is jittered throughout.
train_dataloader = dict(
    batch_size=3,
    dataset=dict(
        pipeline=[dict(type="Resize", ratio=288 / 256), dict(type="RandomCrop"), dict(type="RandomFlip")],
        late_pipeline=None,
    ),
)
