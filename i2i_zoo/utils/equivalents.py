"""The equivalents of names from mmengine, mmagic, timm and CUT, which error messages give. See docs/migrating.md."""


def _expand_names(advice_by_names: dict[str, str]) -> dict[str, str]:
    return {name: advice for names, advice in advice_by_names.items() for name in names.split()}


FREEZING_ADVICE = "Use the top-level key freeze, as in freeze=['generators.*.stem']."
LOADING_ADVICE = "Use the top-level key load_from, with load_only to select modules."
LR_SCALING_ADVICE = "Learning rates are not scaled with the batch size. Set optim_wrapper.NAME.optimizer.lr."

# By the value of `type`.
COMPONENT_EQUIVALENTS = _expand_names(
    {
        "UnpairedImageDataset": "Use UnpairedImages for training, and HeldOutImages for validation.",
        "PairedImageDataset": "Use PairedImages, with one directory for each domain.",
        "Crop": "Use RandomCrop or CenterCrop, whose size is image_size.",
        "Flip": "Use RandomFlip.",
        "PackInputs PackEditInputs": "Remove it: the data set collects its images into an item.",
        "LinearLrInterval": "Use FlatThenLinearLR.",
        "VisualizationHook GenVisualizationHook BasicVisualizationHook": "Use default_hooks.samples.",
        "ExponentialMovingAverageHook": "Use the top-level key ema.",
        "TransFID FrechetInceptionDistance FID": "Use InceptionDistance.",
        "Evaluator EditEvaluator": "Set val_evaluator to the list of metrics.",
        "VisBackend GenVisBackend": "Use LocalVisBackend.",
        "ResnetGenerator": "Use CycleGANGenerator, or ResNetGenerator for CUT's antialiased variant.",
        "PatchDiscriminator": "Use CycleGANDiscriminator, or PatchGANDiscriminator for CUT's antialiased variant.",
    }
)

# By constructor parameter. They apply only to a component that has no parameter of that name.
PARAMETER_EQUIVALENTS = _expand_names(
    {
        "frozen_stages requires_grad": FREEZING_ADVICE,
        "norm_eval": "Use the top-level key freeze, as in freeze=['*.running_*'].",
        "pretrained checkpoint_path": LOADING_ADVICE,
        "data_preprocessor": "Remove it: images are always scaled to [-1, 1].",
        "loss_config": "Each loss has a weight, as in model.cycle_loss.weight. model.losses adds more terms.",
        "loss_weight": "Use weight.",
        "ema_config": "Use the top-level key ema.",
        "default_domain reachable_domains related_domains": "Remove it: --direction selects AtoB or BtoA.",
        "test_mode": "Use the data set HeldOutImages.",
        "base_channels": "Use width.",
        "in_chans": "Use model.channels.",
        "scale crop_size": "Sizes follow image_size. For mmcv's transform, prefix its type, as in 'mmcv.Resize'.",
    }
)

# By command-line flag.
FLAG_EQUIVALENTS = _expand_names(
    {
        "--auto-scale-lr": LR_SCALING_ADVICE,
        "--local_rank --local-rank": "Start the processes with torchrun, which sets LOCAL_RANK instead.",
        "--dataroot --data-dir": "Use --data-root.",
        "--name --checkpoints_dir --experiment": "Use --work-dir.",
        "--gpu_ids": "Use --device, or torchrun for several GPUs.",
        "--continue_train": "Use --resume.",
        "--n_epochs --n_epochs_decay --epochs": "Use --cfg-options train_cfg.max_epochs=N, the total number.",
        "--load_size --crop_size --img-size": "Use --image-size.",
        "--input_nc --output_nc --in-chans": "Use --channels.",
        "--lr": "Use --cfg-options optim_wrapper.generator.optimizer.lr=X, and likewise for the discriminator.",
        "--model --CUT_mode --netG": "The config selects the method and the networks. See `i2i-zoo list configs`.",
        "--model-ema": "Use --cfg-options ema=True.",
        "--initial-checkpoint --pretrained_name": "Use --cfg-options load_from=CHECKPOINT.",
    }
)
