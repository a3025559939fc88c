_base_ = "ittr-cut_horse2zebra.py"

data_root = "data/selfie2anime"
