# The paper's figure 4, top row.
_base_ = "both-losses_male2female.py"

model = dict(council_loss=None)
