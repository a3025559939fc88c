_base_ = "cut_horse2zebra.py"

model = dict(head=dict(type="QueryAttentionHead"))
