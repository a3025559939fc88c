_base_ = "ugatit_selfie2anime.py"

data_root = "data/horse2zebra"
