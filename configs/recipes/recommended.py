# A good model for your own two directories: the small recipe, with a generator that reads DINOv2's features of its
# input. README.md has the results.
_base_ = "small.py"

image_size = dict(_by_device_=dict(default=_base_.image_size, cuda=256))
train_dataloader = dict(batch_size=dict(_by_device_=dict(default=_base_.train_dataloader.batch_size, cuda=8)))
train_cfg = dict(max_iters=dict(_by_device_=dict(default=_base_.train_cfg.max_iters, cuda=10_000)))

# At 256 px, the frozen networks see about the 224 px at which they were trained.
_dino, _resnet = (part.backbone for part in _base_.model.discriminator.discriminator.discriminators)
_dino.zoom = dict(_by_image_size_={"default": _dino.zoom, 192: 0.875})
_resnet.zoom = dict(_by_image_size_={"default": _resnet.zoom, 192: 1.0})
model = dict(
    generator=dict(
        guide=dict(type="BackboneGuide", cell_size=dict(_by_image_size_={"default": 8, 192: 16})),
        norm_cfg=dict(type="SpatialLayerNorm"),
    ),
    nce_loss=dict(weight=0.5),
)
