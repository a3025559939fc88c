"""The operators that blocks are made of.

Each function's last statement is its reference form, in plain PyTorch. The branches before it select equivalent forms
that are tuned for a device, from `cpu` and `cuda`. `dispatch.use_reference_forms` turns all of those off.
"""
