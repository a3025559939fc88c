# Aligned pairs: trainA and trainB with the same file names, or side-by-side files in train. Likewise for test.
_base_ = "unpaired.py"

train_dataloader = dict(
    dataset=dict(
        _delete_=True,
        type="PairedImages",
        pipeline=[dict(type="Resize", ratio=286 / 256), dict(type="RandomCrop"), dict(type="RandomFlip")],
        white_level=None,
    )
)
val_dataloader = dict(dataset=dict(paired=True))
val_evaluator = dict(error=dict(type="PairedError"))
