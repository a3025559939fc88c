_base_ = "dritpp_cat2dog.py"

data_root = "data/male2female"
