_base_ = "cut_cityscapes.py"

model = dict(nce_loss=dict(type="MoNCELoss", epsilon=1.0))
