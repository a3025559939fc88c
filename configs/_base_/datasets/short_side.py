# Council-GAN's preprocessing, which keeps the aspect ratio: resize the shorter side, then crop a square.
_base_ = "unpaired.py"

image_size = 128
train_dataloader = dict(
    batch_size=3,
    dataset=dict(
        pipeline=[
            dict(type="RandomGrayscale", prob=0.05),
            dict(type="RandomFlip"),
            dict(type="ResizeShortSide"),
            dict(type="RandomCrop"),
        ],
        late_pipeline=None,
    ),
)
val_dataloader = dict(dataset=dict(pipeline=[dict(type="ResizeShortSide"), dict(type="CenterCrop")]))
