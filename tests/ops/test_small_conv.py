import pytest
import torch
import torch.nn.functional as F

from i2i_zoo.ops import small_conv
from tests.helpers import assert_same_function, make_random_images


@pytest.mark.parametrize("shape", [(1, 5, 2, 2), (2, 5, 3, 7), (3, 5, 4, 2)])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_the_matrix_products_equal_torchs_convolutions(shape, is_transposed, monkeypatch):
    monkeypatch.setattr(small_conv, "_MIN_WEIGHT_COUNT", 0)
    weight_shape = (5, 3, 4, 4) if is_transposed else (3, 5, 4, 4)
    inputs = [make_random_images(*each).requires_grad_() for each in (shape, weight_shape, (3,))]
    expected = (F.conv_transpose2d if is_transposed else F.conv2d)(*inputs, 2, 1)
    for name in ("conv2d", "conv_transpose2d"):
        monkeypatch.delattr(F, name)
    actual = (small_conv.convolve_small_transposed if is_transposed else small_conv.convolve_small)(*inputs, 2, 1)
    assert actual.is_contiguous(memory_format=torch.channels_last)
    assert_same_function(actual, expected, inputs)
