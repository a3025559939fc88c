"""What is compiled, and how."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import nn
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._inductor.exc import InductorError
from torch.fx.experimental import _config as shape_config
from torch.utils.checkpoint import CheckpointPolicy

from i2i_zoo.errors import get_first_line
from i2i_zoo.models import BackboneDiscriminator, Discriminator, FrozenBackbone, Generator, Method

_COMPARISONS = [getattr(torch.ops.aten, name).Scalar for name in ("lt", "le", "gt", "ge")]


class RecomputeComparisonsPass(CustomGraphPass):
    """Makes a ReLU save its input or output for the backward pass, instead of a boolean mask.

    Inductor's CPU code packs and unpacks booleans one by one, which takes ten times as long as the ReLU.
    """

    def __call__(self, graph: torch.fx.Graph) -> None:
        for node in graph.nodes:
            if node.target in _COMPARISONS and node.meta["val"].is_cpu:
                node.meta |= dict(recompute=CheckpointPolicy.MUST_RECOMPUTE, ac_graph_id=0)

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__,))


# One for all units, since identical units share a graph only if their options are equal.
_RECOMPUTE_COMPARISONS = RecomputeComparisonsPass()
# The same for all compiled code, since each set of flags needs its own precompiled header.
_CPP: dict[str, Any] = {
    "cpp.enable_floating_point_contract_flag": "fast",
    # `get_compiler_error` tries the one instruction set that will be used, where torch would try each.
    "cpp.vec_isa_ok": True,
}


def get_compile_options(channels_last: bool) -> dict[str, Any]:
    """Return the Inductor options of every unit."""
    return {
        # Otherwise Inductor drops the layout in a backward graph, and converts it around each convolution.
        "force_layout_optimization": channels_last,
        "joint_custom_post_pass": _RECOMPUTE_COMPARISONS,
        # Computing GELU twice costs less than writing and reading a float32 feature map.
        "realize_opcount_threshold": 200,
        # On a GPU, this fusion is the suspected source of CantSplit errors in the recipe's backbones.
        "triton.mix_order_reduction": False,
    }


def compile_unit(unit: nn.Module, device: torch.device, any_size: bool, channels_last: bool) -> None:
    """Compile `unit` in place. On a GPU, a graph that fails to compile runs uncompiled, and a warning names it."""
    if device.type == "cuda":
        unit.compile(dynamic=any_size, backend=_get_fallback_backend(type(unit).__name__, channels_last))
    else:
        unit.compile(dynamic=any_size, options=get_compile_options(channels_last))


# Cached, since identical units share a graph only if their backend is the same object.
@cache
def _get_fallback_backend(unit_name: str, channels_last: bool) -> Callable[..., Any]:
    def compile_graph(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        try:
            return torch._inductor.compile(graph, inputs, get_compile_options(channels_last))
        except InductorError as error:
            warnings.warn(f"{unit_name} runs uncompiled, as compiling it failed: {get_first_line(error)}", stacklevel=1)
            return graph

    return compile_graph


@contextmanager
def use_compiler_settings(device: torch.device) -> Iterator[None]:
    """The context of any call that may compile."""
    # On a GPU a failure must surface while its unit compiles, where it has a fallback, and not in the backward pass.
    suppress_compile_errors = device.type == "cuda"
    with (
        # One class, such as ConvNormAct, serves many shapes, and each shape counts as a recompilation.
        torch._dynamo.config.patch(recompile_limit=256, specialize_float=True, suppress_errors=suppress_compile_errors),
        torch._functorch.config.patch(
            backward_pass_autocast="off", force_non_lazy_backward_lowering=suppress_compile_errors
        ),
        torch._inductor.config.patch(_CPP),
        _raise_gc_threshold(),
        # A square first image must not specialize the code to equal sides.
        shape_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
    ):
        yield


@contextmanager
def _raise_gc_threshold() -> Iterator[None]:
    """At its default threshold, Python's garbage collector takes a tenth of the tracing time."""
    previous = gc.get_threshold()
    gc.set_threshold(100 * previous[0], *previous[1:])
    try:
        yield
    finally:
        gc.set_threshold(*previous)


def get_compiler_error(device: torch.device) -> str | None:
    """Return why `torch.compile` fails on `device`, or None. A trial also detects missing headers or Triton."""
    try:
        # Bypass the cache, which may hold a result from a compiler that has been removed.
        trial = torch.compile(lambda x: x.sin() + 1, options={"fx_graph_cache": False, **_CPP})
        trial(torch.zeros(32, device=device))
    except Exception as error:
        return get_first_line(error)
    return None


def list_compile_units(network: nn.Module, is_required: bool = False) -> Iterator[nn.Module]:
    """Yield the modules to compile separately: each discriminator and backbone, and each stage of a generator.

    Identical blocks then share one compiled graph, even across members, and a pass that stops at a tap needs no other.
    A BackboneDiscriminator yields its backbone and heads, which run separately. A discriminator that only wraps others
    stays eager, so that augmentation draws the same random numbers with and without compilation.

    Args:
        network: A method, or any of its modules.
        is_required: Yield `network` itself if it has no such units, as for a method's other inference modules.
    """

    def list_stages(parent: nn.Module) -> Iterator[nn.Module]:
        for child in parent.children():
            yield from list_stages(child) if isinstance(child, nn.ModuleList | nn.ModuleDict) else [child]

    parts = list(list_stages(network))
    if isinstance(network, Generator | BackboneDiscriminator):
        yield from parts
    elif isinstance(network, Discriminator | FrozenBackbone) and not any(isinstance(p, Discriminator) for p in parts):
        yield network
    else:
        inference_modules = network.get_inference_modules().values() if isinstance(network, Method) else []
        required_parts = set(list_stages(nn.ModuleList(inference_modules)))
        units = [unit for part in parts for unit in list_compile_units(part, part in required_parts)]
        yield from units or [network] * is_required
