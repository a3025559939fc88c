_base_ = "../ittr-cut_horse2zebra.py"

model = dict(generator=dict(block=dict(type="HybridPerceptionBlock", attention=dict(type="DPSA", keep=2))))
