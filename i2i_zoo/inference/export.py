"""Exporting trained generators to safetensors, ONNX and `torch.export` archives."""

import io
import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental import _config as shape_config

from i2i_zoo.checkpoint.format import METADATA_KEY, Checkpoint, write_checkpoint
from i2i_zoo.checkpoint.preprocessing import orient_images
from i2i_zoo.checkpoint.restoring import extract_inference_modules
from i2i_zoo.errors import UserError, get_first_line, import_extra
from i2i_zoo.inference.tracing import ExportedGenerator, measure_export_error, silence_exporter
from i2i_zoo.models import Generator
from i2i_zoo.utils.files import open_atomic

# The name of the JSON metadata among the extra files of a `torch.export` archive.
ARCHIVE_METADATA_NAME = f"{METADATA_KEY}.json"


def export_generators(
    checkpoint: Checkpoint, path: Path, member: int | None, direction: str | None, input_digest: str
) -> None:
    """Write a checkpoint of the inference modules alone. It contains no config, and so no path of the run.

    Args:
        checkpoint: The source. Its averaged weights are used, if it has any.
        path: The output file.
        member: Keep only this council member; None keeps all.
        direction: Keep only this direction; None keeps all.
        input_digest: The digest of the source file, to store in the metadata.
    """
    modules, blueprint = extract_inference_modules(checkpoint, direction, member)
    images, iteration = orient_images(checkpoint["meta"]["images"], direction), checkpoint["meta"]["iter"]
    meta = dict(blueprint=blueprint, images=images, iter=iteration, input_digest=input_digest)
    write_checkpoint(path, modules.state_dict(), meta)


def read_onnx_input_digest(path: Path) -> str | None:
    """Return the `input_digest` that `export_onnx` stored in `path`, or None for any other file."""
    onnx = import_extra("onnx", "onnx")
    try:
        model = onnx.load(path, load_external_data=False)
        return json.loads({entry.key: entry.value for entry in model.metadata_props}[METADATA_KEY])["input_digest"]
    except (import_extra("google.protobuf.message", "onnx").DecodeError, LookupError, TypeError, ValueError):
        return None


def export_onnx(generator: Generator | ExportedGenerator, path: Path, meta: Mapping[str, Any] | None = None) -> float:
    """Export a generator with dynamic batch, height and width, if onnxruntime's outputs match PyTorch's.

    Args:
        generator: The network. An `ExportedGenerator` can fix its domain or its style.
        path: The output file.
        meta: Stored as JSON in the model's metadata.

    Returns:
        The largest absolute difference between the two runtimes' outputs, which are in [-1, 1].
    """
    onnxruntime, _ = (import_extra(name, "onnx") for name in ("onnxruntime", "onnxscript"))
    network = generator if isinstance(generator, ExportedGenerator) else ExportedGenerator(generator)
    try:
        with silence_exporter(), torch.no_grad():
            program = torch.onnx.export(
                network,
                network.create_example_inputs(),
                input_names=network.input_names,
                output_names=network.output_names,
                dynamic_shapes=network.get_dynamic_shapes(),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(f"{type(network.generator).__name__} cannot be written as ONNX: {cause}") from None
    assert program is not None
    axes: Any = program.model.graph.inputs[0].shape
    program.rename_axes({axes[axis]: name for axis, name in {0: "batch", 2: "height", 3: "width"}.items()})
    # Each node records its Python source, with local paths.
    import_extra("onnx_ir.passes.common", "onnx").ClearMetadataAndDocStringPass()(program.model)
    if meta is not None:
        program.model.metadata_props[METADATA_KEY] = json.dumps(meta)
    data = program.model_proto.SerializeToString()

    session = onnxruntime.InferenceSession(data, providers=["CPUExecutionProvider"])

    def run_session(*inputs: Tensor) -> Tensor:
        arrays = {name: value.numpy() for name, value in zip(network.input_names, inputs, strict=True)}
        return torch.from_numpy(session.run(["output"], arrays)[0])

    max_error = measure_export_error(network, run_session, "ONNX")
    with open_atomic(path) as file:
        file.write(data)
    return max_error


def read_archive_input_digest(path: Path) -> str | None:
    """Return the `input_digest` that `export_archive` stored in `path`, or None for any other file."""
    # Not `torch.export.load`, which unpickles parts of the file.
    try:
        with zipfile.ZipFile(path) as archive:
            (name,) = (name for name in archive.namelist() if name.endswith(f"/extra/{ARCHIVE_METADATA_NAME}"))
            return json.loads(archive.read(name))["input_digest"]
    except (zipfile.BadZipFile, LookupError, TypeError, ValueError):
        return None


def export_archive(
    generator: Generator | ExportedGenerator, path: Path, meta: Mapping[str, Any] | None = None
) -> float:
    """Like `export_onnx`, but write a `torch.export` archive, which `torch.export.load` runs without this package."""
    network = generator if isinstance(generator, ExportedGenerator) else ExportedGenerator(generator)
    buffer, extra_files = io.BytesIO(), None if meta is None else {ARCHIVE_METADATA_NAME: json.dumps(meta)}
    try:
        # Otherwise the program would assume that no dynamic size, such as that of the batch, is 1.
        with silence_exporter(), torch.no_grad(), shape_config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
            program = torch.export.export(
                network,
                network.create_example_inputs(),
                dynamic_shapes=network.get_dynamic_shapes(),
                prefer_deferred_runtime_asserts_over_guards=True,
            )
    except Exception as error:  # The tracer's errors share no base.
        name = type(network.generator).__name__
        raise UserError(f"{name} cannot be traced by torch.export: {get_first_line(error)}") from None
    for module in program.graph_module.modules():
        _strip_graph(module)
    with silence_exporter():
        torch.export.save(program, buffer, extra_files=extra_files)
        loaded = torch.export.load(io.BytesIO(buffer.getvalue())).module()
    max_error = measure_export_error(network, loaded, "torch.export")
    with open_atomic(path) as file:
        file.write(buffer.getvalue())
    return max_error


def _strip_graph(module: Any) -> None:
    """Remove the stack traces, which have local paths, and the assertions on sizes from the `GraphModule` `module`."""
    for node in list(module.graph.nodes):
        node.meta.pop("stack_trace", None)
        # Inferring a memory layout asserts that sizes are not 1, on which no value depends. ONNX drops these too.
        if node.target is torch.ops.aten._assert_scalar.default:
            module.graph.erase_node(node)
    module.graph.eliminate_dead_code()
    module.recompile()
