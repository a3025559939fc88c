_base_ = "../ittr-cut_cityscapes.py"

model = dict(generator=dict(block=dict(type="HybridPerceptionBlock", attention=dict(type="DPSA", keep=16))))
