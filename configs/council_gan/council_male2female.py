_base_ = [
    "../_base_/models/council_gan.py",
    "../_base_/datasets/short_side.py",
    "../_base_/schedules/council_gan.py",
    "../_base_/runtime/default.py",
]

data_root = "data/male2female"
image_size = 256
train_dataloader = dict(
    dataset=dict(
        pipeline=[
            dict(type="RandomGrayscale", prob=0.05),
            dict(type="ColorJitter", brightness=0.1, contrast=0.1, saturation=0.1, hue=0.1),
            dict(type="RandomFlip"),
            dict(type="ResizeShortSide"),
            dict(type="RandomCrop"),
        ],
    ),
)
