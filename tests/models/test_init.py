import copy

import pytest
import timm
import torch
from torch import nn

from i2i_zoo.registry import MODELS
from tests.helpers import perturb_weights


class PretrainedBlock(nn.Module):
    """A pretrained part, and a new convolution."""

    def __init__(self, dim, get_part):
        super().__init__()
        self.part, self.conv = get_part(), nn.Conv2d(dim, dim, 1)


@pytest.mark.parametrize(
    ("name", "submodule", "load_in_block"),
    [("test_resnet", "", False), ("test_vit", "blocks.0", False), ("test_resnet", "conv1", True)],
)
def test_a_pretrained_part_of_a_block_keeps_its_weights(name, submodule, load_in_block):
    pretrained = perturb_weights(timm.create_model(name))

    def get_part():
        network = timm.create_model(name) if load_in_block else copy.deepcopy(pretrained)
        if load_in_block:
            network.load_state_dict(pretrained.state_dict())
        return network.get_submodule(submodule)

    block = dict(type=PretrainedBlock, get_part=get_part)
    built = MODELS.build(dict(type="ResNetGenerator", width=4, num_blocks=1, block=block)).blocks[0]
    torch.testing.assert_close(
        built.part.state_dict(), pretrained.get_submodule(submodule).state_dict(), rtol=0, atol=0
    )
    assert not built.conv.bias.any()
    assert not any(module._load_state_dict_post_hooks for module in built.modules())
