# CUT's and ITTR's preprocessing, which resizes to a square. The transforms take their sizes from image_size.
image_size = 256

train_dataloader = dict(
    batch_size=1,
    dataset=dict(
        type="UnpairedImages",
        pipeline=[dict(type="Resize", ratio=286 / 256), dict(type="RandomCrop"), dict(type="RandomFlip")],
        # CUT stops jittering the crop while the learning rate decays.
        late_pipeline="no_jitter",
        late_from=0.5,
    ),
)
val_dataloader = dict(batch_size=4, dataset=dict(type="HeldOutImages", pipeline=[dict(type="Resize")]))

# The first score selects best.pth.
val_evaluator = dict(
    fid=dict(type="InceptionDistance"),
    swd=dict(type="SlicedWasserstein"),
    edges=dict(type="EdgeCorrelation"),
)
