"""Upper limits on numeric parameters. A larger value is refused before any memory is allocated for it."""

# The side of the images that a network receives, in pixels. Its square is within data.images.MAX_PIXELS.
MAX_IMAGE_SIZE = 8192
# Images per step and process.
MAX_BATCH_SIZE = 4096
# Translations of one input, or images in one sample grid.
MAX_SAMPLE_COUNT = 1024
# Generators per direction.
MAX_MEMBER_COUNT = 64
# Worker processes per data loader.
MAX_WORKER_COUNT = 256
# The `width` of a network: the channels of its first layer.
MAX_NETWORK_WIDTH = 1024
# Blocks in a generator's body.
MAX_BLOCK_COUNT = 256

# The limits on this package's components, by constructor parameter. The registries apply them.
PARAMETER_LIMITS = {
    **dict.fromkeys(["image_size", "size"], MAX_IMAGE_SIZE),
    "num_images": MAX_SAMPLE_COUNT,
    "num_members": MAX_MEMBER_COUNT,
    "width": MAX_NETWORK_WIDTH,
    **dict.fromkeys(
        ["dim", "mapping_width", "noise_dim", "style_dim", "num_domains", "num_classes"], 16 * MAX_NETWORK_WIDTH
    ),
    "num_blocks": MAX_BLOCK_COUNT,
    # Each of a discriminator's layers or scales downsamples by 2.
    **dict.fromkeys(["num_layers", "num_scales"], 16),
    "num_masks": 64,
    "pool_size": 100_000,
}
