_base_ = "ugatit-light_selfie2anime.py"

data_root = "data/horse2zebra"
