# A short run that gives a generator of 0.85 M parameters. README.md has the results and the ablations.
# It downloads three timm networks from the Hugging Face hub: the two backbones and the metric's, 230 MB in all.
_base_ = [
    "../_base_/models/cut.py",
    "../_base_/datasets/unpaired.py",
    "../_base_/schedules/cut.py",
    "../_base_/runtime/default.py",
]

data_root = "my_images"
image_size = 128
# The generator starts from its input, so it would not learn to exchange bright and dark.
invert_source = "auto"

_dino = dict(type="FrozenBackbone", name="vit_small_patch14_dinov2.lvd142m", layers=[3, 7, 11], zoom=1.3)
_resnet = dict(type="FrozenBackbone", name="resnet18.a1_in1k", layers=[1, 2, 3, 4], zoom=1.5)
model = dict(
    generator=dict(type="ITTRGenerator", width=32, num_blocks=3, input_skip="gated", init="normal"),
    discriminator=dict(
        type="AugmentedDiscriminator",
        policy=["translation"],
        discriminator=dict(
            type="CombinedDiscriminator",
            discriminators=[
                dict(type="BackboneDiscriminator", backbone=_dino, width=128),
                dict(type="BackboneDiscriminator", backbone=_resnet),
            ],
        ),
    ),
    head=dict(dim=64, num_patches=64, init=None),
    identity=False,
)
ema = dict(decay=0.995)

# Photographs keep their shape. Validation scores them whole, as `translate` takes them.
_pipeline = [dict(type="ResizeShortSide", ratio=286 / 256), dict(type="RandomCrop"), dict(type="RandomFlip")]
train_dataloader = dict(batch_size=4, dataset=dict(pipeline=_pipeline, late_pipeline=None))
val_dataloader = dict(dataset=dict(pipeline=[dict(type="ResizeShortSide")]))
val_evaluator = dict(
    fid=dict(type="BackboneDistance", backbone="inception_v3.tv_in1k"),
    structure=dict(type="StructureDistance"),
)

train_cfg = dict(_delete_=True, max_iters=2000, val_interval=1000)
_adam = dict(optimizer=dict(lr=1e-3, betas=(0.5, 0.99)))
optim_wrapper = dict(generator=_adam, discriminator=_adam)
