"""A block of a timm model as the body block of a generator."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from i2i_zoo.errors import UserError, check_choice, get_first_line
from i2i_zoo.models.backbone import convert_timm_errors
from i2i_zoo.registry import MODELS, check_arguments

# NLC is (batch, tokens, channels).
_LAYOUTS = "NCHW", "NLC", "NHWC"
_OUTPUT_CHANNEL_PARAMETERS = "dim_out", "out_channels", "out_chs", "out_dim", "planes"


def list_timm_blocks() -> dict[str, type[nn.Module]]:
    """Return the block classes of `timm.models` by "module.Class". Nothing else is reachable from a config."""
    import timm

    return {
        f"{module_name}.{class_name}": block_class
        for module_name, module in inspect.getmembers(timm.models, inspect.ismodule)
        for class_name, block_class in inspect.getmembers(module, inspect.isclass)
        if block_class.__module__ == module.__name__ == f"timm.models.{module_name}"
        and issubclass(block_class, nn.Module)
        and ("Block" in class_name or "Bottleneck" in class_name)
    }


@MODELS.register_module()
class TimmBlock(nn.Module):
    """A block class of timm, such as ConvNeXt's or a ViT's, from (B, dim, H, W) to the same shape.

    The block's tensor layout is detected. It keeps its own weight initialization.

    Args:
        dim: The number of channels, which is passed as the block's first argument.
        name: The module in `timm.models` and the class: "convnext.ConvNeXtBlock", "vision_transformer.Block".
        **kwargs: The block's other arguments, such as `num_heads`.
    """

    def __init__(self, dim: int, name: str = "convnext.ConvNeXtBlock", **kwargs: Any) -> None:
        super().__init__()
        block_classes = list_timm_blocks()
        # For a class name without its module, suggest only the classes of that name.
        check_choice("timm block", name, [key for key in block_classes if key.endswith(f".{name}")] or block_classes)
        first_parameter, *other_parameters = inspect.signature(block_classes[name]).parameters.values()
        arguments = {p.name: dim for p in other_parameters if p.name in _OUTPUT_CHANNEL_PARAMETERS}
        arguments |= {first_parameter.name: dim, **kwargs}
        check_arguments(block_classes[name], arguments, f"timm's {name}")
        with convert_timm_errors(f"timm's {name} cannot be built with {arguments}"):
            self.block = block_classes[name](**arguments)
        self._detect_layout(dim, name)

    @torch.no_grad()
    def _detect_layout(self, dim: int, name: str) -> None:
        # No other axis has the size `dim`, so only the block's own layout can succeed.
        probe = torch.zeros(1, dim, *((7, 9) if dim in (6, 10, 60) else (6, 10)))
        failures = []
        for self.layout in _LAYOUTS:
            try:
                if (shape := self.eval()(probe).shape) == probe.shape:
                    self.train()
                    return
                failures.append(f"{self.layout}: the output is {list(shape)}")
            except Exception as error:  # A wrong layout can fail in any way.
                failures.append(f"{self.layout}: {get_first_line(error)}")
        raise UserError(f"timm's {name} does not map {list(probe.shape)} to the same shape ({'; '.join(failures)}).")

    def forward(self, x: Tensor) -> Tensor:
        if self.layout == "NLC":
            return self.block(x.flatten(2).mT).mT.unflatten(2, x.shape[2:])
        if self.layout == "NHWC":
            return self.block(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        return self.block(x)
