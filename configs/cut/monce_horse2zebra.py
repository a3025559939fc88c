_base_ = "cut_horse2zebra.py"

model = dict(nce_loss=dict(type="MoNCELoss", epsilon=0.1))
