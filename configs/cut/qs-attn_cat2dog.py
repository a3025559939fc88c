_base_ = "qs-attn_horse2zebra.py"

data_root = "data/cat2dog"
