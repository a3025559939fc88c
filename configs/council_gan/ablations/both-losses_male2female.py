# The paper's figure 4, bottom row.
_base_ = "../council_male2female.py"

train_cfg = dict(max_iters=100_000)
