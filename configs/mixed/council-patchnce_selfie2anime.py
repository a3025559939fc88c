# PatchNCE preserves the content of each member's input. Its weight equals the GAN loss's, as in CUT.
_base_ = "../council_gan/council_selfie2anime.py"

model = dict(nce_loss=dict(type="PatchNCELoss", weight=26.0))
