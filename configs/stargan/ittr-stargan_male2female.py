_base_ = "stargan_male2female.py"

model = dict(generator=dict(type="ITTRGenerator", init="normal"))
