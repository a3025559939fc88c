# A small ITTR learns to stain gray tissue, in minutes on a laptop. staining/README.md credits the images.
_base_ = ["../_base_/models/cut.py", "../_base_/schedules/cut.py", "../_base_/runtime/default.py"]

data_root = "{{ fileDirname }}/staining"
image_size = 32

# norm_cfg=None: the stain depends on absolute brightness, which instance norm removes from small crops.
model = dict(
    generator=dict(type="ITTRGenerator", width=16, num_blocks=2, norm_cfg=None, input_skip=True, init="normal"),
    discriminator=dict(width=16, num_layers=2, norm_cfg=None, init="kaiming"),
    head=dict(dim=64, num_patches=64, init=None),
)
ema = True

train_dataloader = dict(
    batch_size=2,
    dataset=dict(type="UnpairedImages", pipeline=[dict(type="RandomCrop"), dict(type="RandomFlip")]),
)
val_dataloader = dict(dataset=dict(type="HeldOutImages"))
val_evaluator = dict(
    error=dict(type="PairedError"),
    swd=dict(type="SlicedWasserstein"),
    edges=dict(type="EdgeCorrelation"),
)

train_cfg = dict(max_iters=1000, val_interval=200)
optim_wrapper = dict(generator=dict(optimizer=dict(lr=5e-4)), discriminator=dict(optimizer=dict(lr=1e-3)))
randomness = dict(seed=0)
