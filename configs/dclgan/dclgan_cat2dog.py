_base_ = "dclgan_horse2zebra.py"

data_root = "data/cat2dog"
