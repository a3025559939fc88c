# The authors of Fixed-Point GAN state that a patent is pending. See README.md.
_base_ = "../stargan/stargan_male2female.py"

data_root = "data/glasses"
model = dict(
    type="FixedPointGAN",
    generator=dict(residual=True),
    identity_loss=dict(type="ReconstructionLoss", weight=10.0),
)
