_base_ = "munit_male2female.py"

data_root = "data/selfie2anime"
