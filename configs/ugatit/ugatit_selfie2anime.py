_base_ = "ugatit-light_selfie2anime.py"

# A quarter of image_size.
model = dict(generator=dict(style_grid_size=64))
