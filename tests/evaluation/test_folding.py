"""A rewritten feature network computes the same function."""

import copy

import pytest
import torch
from timm.models.inception_v3 import InceptionC as TimmInceptionC
from torch import nn
from torchvision.models.inception import InceptionC

from i2i_zoo.evaluation.folding import FourierConv, optimize_frozen_network


@pytest.mark.parametrize("kernel_size", [(1, 7), (7, 1), (1, 9), (3, 1)])
@pytest.mark.parametrize("size", [(17, 17), (1, 2), (8, 13), (40, 6)])
def test_fourier_conv_equals_the_direct_one(kernel_size, size):
    conv = nn.Conv2d(3, 5, kernel_size, padding=[side // 2 for side in kernel_size]).double().requires_grad_(False)
    x = torch.randn(2, 3, *size).double()
    torch.testing.assert_close(FourierConv(conv)(x), conv(x), rtol=0, atol=1e-12)


@pytest.mark.parametrize("block_class", [InceptionC, TimmInceptionC])
def test_an_inception_block_keeps_its_output_without_batch_norms(block_class):
    block, x = block_class(6, 128).double(), torch.randn(2, 6, 5, 7).double()
    for norm in (module for module in block.modules() if isinstance(module, nn.BatchNorm2d)):
        for tensor in (norm.weight.data, norm.bias.data, norm.running_mean, norm.running_var):
            tensor.uniform_(0.1, 0.5)
    optimized = optimize_frozen_network(copy.deepcopy(block), torch.device("cpu"))
    modules = list(optimized.modules())
    assert sum(isinstance(each, FourierConv) for each in modules) == 6
    assert not any(isinstance(each, nn.BatchNorm2d) for each in modules)
    torch.testing.assert_close(optimized(x), block.eval()(x), rtol=0, atol=1e-12)
