_base_ = [
    "../_base_/models/council_gan_paper.py",
    "../_base_/datasets/short_side.py",
    "../_base_/schedules/council_gan.py",
    "../_base_/runtime/default.py",
]

data_root = "data/selfie2anime"
model = dict(generator=dict(focus=None), council_loss=dict(weight=0.5), focus_loss=None)
train_dataloader = dict(
    dataset=dict(
        pipeline=[
            dict(type="RandomPerspective", distortion=0.35, prob=0.5),
            dict(type="RandomAffine", degrees=35, shift=0.1),
            dict(type="RandomGrayscale", prob=0.25),
            dict(type="ColorJitter", hue=0.15),
            dict(type="RandomFlip"),
            dict(type="ResizeShortSide"),
            dict(type="RandomCrop"),
        ],
        # The last 100,000 of the million iterations use no augmentation.
        late_pipeline=[dict(type="ResizeShortSide"), dict(type="RandomCrop")],
        late_from=0.9,
    ),
)
