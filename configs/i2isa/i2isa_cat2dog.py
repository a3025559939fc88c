_base_ = "i2isa_horse2zebra.py"

data_root = "data/cat2dog"
