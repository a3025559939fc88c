# The paper's figure 4, middle row.
_base_ = "both-losses_male2female.py"

model = dict(generator=dict(focus=None), focus_loss=None)
