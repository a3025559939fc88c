# ITTR changes only what its mask covers.
_base_ = "../ittr/ittr-cut_horse2zebra.py"

# With CUT's initialization, PatchNCE drives the mask to 0 before the masked layer has learned anything.
model = dict(
    generator=dict(focus=dict(type="FocusHead", num_masks=1), input_skip=True, init="normal"),
    discriminator=dict(init="normal"),
    focus_loss=dict(type="FocusLoss", size_weight=0.1, binary_weight=0.01),
    focus_start=2_000,
)
