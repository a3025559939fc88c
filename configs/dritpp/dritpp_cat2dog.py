_base_ = "dritpp_horse2zebra.py"

data_root = "data/cat2dog"
# The released code's `--concat 0`, which its authors advise when shapes change.
model = dict(
    generator=dict(conditioning="feature_wise"),
    style_encoder=dict(type="ConvStyleEncoder", init="normal"),
)
