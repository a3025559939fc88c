_base_ = "cut_horse2zebra.py"

model = dict(identity=False, mirror=True, nce_loss=dict(weight=10.0))

# 150 epochs at the full learning rate, then 50 of linear decay.
train_cfg = dict(max_epochs=200)
param_scheduler = dict(flat=0.75)
train_dataloader = dict(dataset=dict(late_from=0.75))
