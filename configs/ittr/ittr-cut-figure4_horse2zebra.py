# The block exactly as the paper's figure 4 draws it: no skip around the FFN, and keys taken from before their norm.
_base_ = "ittr-cut_horse2zebra.py"

model = dict(
    generator=dict(
        block=dict(type="HybridPerceptionBlock", ffn_skip=False, attention=dict(type="DPSA", normalize_keys=False)),
    ),
)
