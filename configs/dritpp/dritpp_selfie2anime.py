_base_ = "dritpp_cat2dog.py"

data_root = "data/selfie2anime"
