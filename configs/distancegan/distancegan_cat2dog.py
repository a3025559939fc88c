_base_ = "distancegan_horse2zebra.py"

data_root = "data/cat2dog"
