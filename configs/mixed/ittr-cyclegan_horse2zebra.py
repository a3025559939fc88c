_base_ = "../cyclegan/cyclegan_horse2zebra.py"

model = dict(generator=dict(type="ITTRGenerator", init="normal"))
