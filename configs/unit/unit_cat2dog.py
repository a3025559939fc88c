_base_ = "unit_horse2zebra.py"

data_root = "data/cat2dog"
