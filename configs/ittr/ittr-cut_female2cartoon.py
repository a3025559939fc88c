_base_ = "ittr-cut_horse2zebra.py"

data_root = "data/female2cartoon"
