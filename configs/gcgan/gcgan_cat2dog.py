_base_ = "gcgan_horse2zebra.py"

data_root = "data/cat2dog"
model = dict(share_generator=True)
