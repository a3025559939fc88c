_base_ = "lsesim_horse2zebra.py"

model = dict(head=dict(learned=False, window=64))
