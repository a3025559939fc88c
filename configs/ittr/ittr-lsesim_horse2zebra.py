_base_ = "../lsesim/lsesim_horse2zebra.py"

model = dict(generator=dict(type="ITTRGenerator"))
