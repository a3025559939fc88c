# A council of ITTRs. Noise makes each of them multi-modal, and the focus loss gives each a focus head.
_base_ = "../council_gan/council_glasses.py"

model = dict(generator=dict(type="ITTRGenerator", noise_dim=64, init="normal"))
