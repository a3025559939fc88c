_base_ = "unpaired.py"

data_root = "data/horse2zebra"
