# False gives eager float32.
fast_path = dict(precision="auto", compile="auto")
# True, or dict(decay=...), keeps an exponential moving average of the generator, which inference uses.
ema = False
tensorboard = False
randomness = dict(seed=None)
env_cfg = dict(cudnn_benchmark=True)

# An interval of None scales with the length of the run.
default_hooks = dict(
    progress=dict(interval=50),
    samples=dict(interval=None, num_images=8),
    collapse=dict(interval=50, patience=4),
    checkpoint=dict(interval=None, max_keep_ckpts=2, save_best="auto"),
)
