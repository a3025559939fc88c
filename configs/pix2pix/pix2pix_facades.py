# Labels to photographs. The data set has the photographs in A, the left half, so this translates B into A.
_base_ = "pix2pix.py"

data_root = "data/facades"
train_dataloader = dict(dataset=dict(source="trainB", target="trainA"))
val_dataloader = dict(dataset=dict(source="testB", target="testA"))
