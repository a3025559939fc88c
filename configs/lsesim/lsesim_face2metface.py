_base_ = "lsesim_horse2zebra.py"

data_root = "data/face2metface"
