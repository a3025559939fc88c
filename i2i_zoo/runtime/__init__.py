"""Precision, compilation, CUDA graphs, memory allocation and tiling, for training and inference."""
