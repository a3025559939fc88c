_base_ = "cyclegan_horse2zebra.py"

data_root = "data/selfie2anime"
