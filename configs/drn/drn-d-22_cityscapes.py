# The segmenter of the DRN score, with its authors' recipe, on the 256 px images that `prepare cityscapes` makes.
_base_ = "../_base_/runtime/default.py"

data_root = "data/cityscapes"
image_size = 256
model = dict(
    type="Segmentation",
    generator=dict(type="DRNSegmenter", imagenet_weights="http://dl.yf.io/drn/drn_d_22-4bd2f8ea.pth"),
)

train_dataloader = dict(
    batch_size=32,
    num_workers=4,
    dataset=dict(
        type="PairedImages",
        source="trainB",
        target="trainLabels",
        pipeline=[dict(type="RandomCrop"), dict(type="RandomFlip")],
    ),
)
val_dataloader = dict(
    batch_size=4, dataset=dict(type="HeldOutImages", source="testB", target="testLabels", truth="testLabels")
)
val_evaluator = dict(segmentation=dict(type="SegmentationScore"))

train_cfg = dict(max_epochs=250)
optim_wrapper = dict(generator=dict(optimizer=dict(type="SGD", lr=0.01, momentum=0.9, weight_decay=1e-4)))
# The learning rate is divided by 10 after every 100 epochs.
param_scheduler = dict(type="StaircaseLR", every=0.4, gamma=0.1)
