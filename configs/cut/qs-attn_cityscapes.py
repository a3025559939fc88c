_base_ = "qs-attn_horse2zebra.py"

data_root = "data/cityscapes"
val_evaluator = dict(drn=dict(type="DRNScore", weights="work_dirs/drn-d-22_cityscapes/best.pth"))
