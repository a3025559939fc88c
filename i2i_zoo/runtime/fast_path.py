"""Precision, layout, compilation and allocation, selected once for any method."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from i2i_zoo.errors import UserError, check_choice, check_count
from i2i_zoo.models import Method
from i2i_zoo.ops.dispatch import get_kernel_error, use_kernels, use_reference_forms
from i2i_zoo.registry import check_arguments
from i2i_zoo.runtime.allocator import keep_freed_memory, map_large_blocks
from i2i_zoo.runtime.cuda_graphs import CAPTURE_FUNCTIONS, CaptureFunction, schedule_streams
from i2i_zoo.runtime.stream_scheduling import is_schedulable

# Compiling saves time past either of these. The work is steps x pixels x generator parameters, and counts on a CPU.
# The steps count everywhere, since a GPU or a small model is limited by the number of calls.
_MIN_WORK_TO_COMPILE = 1e14
_MIN_STEPS_TO_COMPILE = 5000
_MAX_STREAMS = 24
_SWITCHES = "compile", "channels_last", "fused_optimizer", "keep_memory", "tf32", "cuda_graphs", "tuned_ops"


@dataclass
class FastPath:
    """The config's `fast_path`.

    Args:
        precision: "bfloat16", "float16", "float32", or "auto" for the result of `select_precision`.
        compile: True, False, or "auto" for long runs that do not use `kernels`.
        channels_last: Store convolution weights, and so their outputs, in the channels-last layout.
        fused_optimizer: Use torch's fused update, in optimizers that have one.
        keep_memory: On a CPU, stop glibc from returning freed tensors to the system, and faulting them in again.
        tf32: On a GPU, let a training step's float32 products round their inputs to 10 bits.
        cuda_graphs: On a GPU, capture the step and replay it.
        tuned_ops: Use the tuned forms of `i2i_zoo.ops`. False also turns off `kernels`.
        kernels: On a GPU with bfloat16, use the Triton kernels of `i2i_zoo.ops.cuda`, which need no tracing.
        streams: How many streams a captured, uncompiled step may spread its independent operators over.
    """

    precision: str = "auto"
    compile: bool | str = "auto"
    channels_last: bool = True
    fused_optimizer: bool = True
    keep_memory: bool = True
    tf32: bool = True
    cuda_graphs: bool = True
    tuned_ops: bool = True
    # These two stay off until `benchmarks/gpu.sh` has shown on a GPU that they are correct and faster.
    kernels: bool = False
    streams: int = 1

    def __post_init__(self) -> None:
        check_choice("fast_path.precision", self.precision, ("auto", "bfloat16", "float16", "float32"))
        check_count("fast_path.streams", self.streams, maximum=_MAX_STREAMS)
        if self.compile not in ("auto", True, False):
            raise UserError(f"fast_path.compile must be True, False or 'auto', not {self.compile!r}.")
        self.device = torch.device("cpu")
        self.uses_kernels = False

    @classmethod
    def from_config(cls, value: Any) -> "FastPath":
        """Return the fast path for the config's `value`: a dict of arguments, True for the defaults, or False."""
        if isinstance(value, bool):
            return cls() if value else cls("float32", **dict.fromkeys(_SWITCHES, False))
        check_arguments(cls, value, "fast_path")
        return cls(**value)

    def prepare_model(self, model: nn.Module, device: torch.device) -> None:
        """Move `model` to `device` and set its layout. Resolve the options that depend on the device."""
        self.device = device
        model.to(device)
        if self.channels_last:
            convert_to_channels_last(model)
        if self.precision == "auto":
            self.precision = select_precision(device)
        # Triton supports the GPUs that have bfloat16.
        self.uses_kernels = self.kernels and self.tuned_ops and device.type == "cuda" and has_bfloat16(device)
        if device.type == "cuda":
            # Code that asks for float32, above all the metrics, must not be rounded to TF32's 10 bits.
            torch.backends.cudnn.allow_tf32 = False
        elif self.keep_memory:
            map_large_blocks()

    def retain_freed_memory(self) -> None:
        """Make glibc retain freed memory. Call it once all long-lived objects exist, as after the first step."""
        if self.keep_memory and self.device.type == "cpu":
            keep_freed_memory()

    def start_training(self, model: Method, step_count: int, batch_pixels: int) -> str:
        """Compile `model` if that suits `step_count` steps of `batch_pixels` pixels. Return a line for the log."""
        kernel_error = self.check_kernels()
        if self.compile == "auto":
            # A guide runs on few tokens, in matrix products that compiling does not accelerate.
            sizes = [value.numel() for name, value in model.generators.named_parameters() if ".guide." not in name]
            work = step_count * batch_pixels * sum(sizes)
            is_long = step_count >= _MIN_STEPS_TO_COMPILE or (
                self.device.type == "cpu" and work >= _MIN_WORK_TO_COMPILE
            )
            self.compile = is_long and not self.uses_kernels and self.device.type != "mps"
        mode = "with Triton kernels" if self.uses_kernels else "not compiled"
        if kernel_error:
            mode = f"without Triton kernels, which do not work here ({kernel_error})"
        if self.compile and (compiler_error := self.compile_model(model, any_size=False)):
            mode = f"not compiled, as no working compiler was found ({compiler_error})"
        elif self.compile:
            mode = "compiled, so the first step is slow"
        return f"Running on {self.device.type} in {self.precision}, {mode}."

    def check_kernels(self) -> str | None:
        """Turn the Triton kernels off if they do not work here, and return the error."""
        if self.uses_kernels and (error := get_kernel_error(self.device)):
            self.uses_kernels = False
            return error
        return None

    def select_capture_function(self, model: nn.Module) -> CaptureFunction | None:
        """Return the function that captures the steps of `model`, or None if they are to run eagerly."""
        capture_fn = CAPTURE_FUNCTIONS.get(self.device.type) if self.cuda_graphs else None
        # Compiled code launches its kernels directly, where the scheduler cannot observe them.
        can_schedule = self.device.type == "cuda" and self.streams > 1 and not self.compile and is_schedulable(model)
        return schedule_streams(capture_fn, self.streams) if capture_fn and can_schedule else capture_fn

    def compile_model(self, model: nn.Module, any_size: bool) -> str | None:
        """Compile `model` in place, for each input size or for `any_size`. Return any compiler error."""
        from i2i_zoo.runtime import compilation  # Importing Inductor takes a second.

        error = compilation.get_compiler_error(self.device)
        self.compile = error is None
        for unit in compilation.list_compile_units(model) if self.compile else ():
            compilation.compile_unit(unit, self.device, any_size, self.channels_last)
        return error

    @contextmanager
    def use_step_context(self) -> Iterator[None]:
        """The context of one training step, or of a fast translation."""
        with ExitStack() as stack:
            if self.precision != "float32":
                # A cached cast of the discriminator's weights would be stale after their update within the step.
                dtype = getattr(torch, self.precision)
                stack.enter_context(torch.autocast(self.device.type, dtype, cache_enabled=False))
            self.check_kernels()
            if self.uses_kernels:
                stack.enter_context(use_kernels(self.device.type))
            if not self.tuned_ops:
                stack.enter_context(use_reference_forms())
            if self.tf32 and self.device.type == "cuda":
                stack.enter_context(_allow_tf32())
            if self.compile is True:
                from i2i_zoo.runtime.compilation import use_compiler_settings

                stack.enter_context(use_compiler_settings(self.device))
            yield
        self.retain_freed_memory()

    @contextmanager
    def use_evaluation_context(self) -> Iterator[None]:
        """The context of validation and samples, which run in float32 and are too short to gain from compiling."""
        with torch.no_grad(), ExitStack() as stack:
            if not self.tuned_ops:
                stack.enter_context(use_reference_forms())
            if self.compile is True:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            yield


@contextmanager
def _allow_tf32() -> Iterator[None]:
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    previous = cudnn.allow_tf32, matmul.allow_tf32
    cudnn.allow_tf32 = matmul.allow_tf32 = True
    try:
        yield
    finally:
        cudnn.allow_tf32, matmul.allow_tf32 = previous


def convert_to_channels_last(model: nn.Module) -> None:
    """Convert the weights of each convolution in `model` to the channels-last layout."""
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
            layer.to(memory_format=torch.channels_last)


def select_precision(device: torch.device) -> str:
    """Return bfloat16 where the hardware has it, float16 on older GPUs with tensor cores, and otherwise float32."""
    if has_bfloat16(device):
        return "bfloat16"
    return "float16" if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 0) else "float32"


def has_bfloat16(device: torch.device) -> bool:
    """Return whether the hardware multiplies in bfloat16. Where it is only emulated, float32 is faster."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
