"""The pretrained generators that ship with the package. Each is a file `MODEL.TAG.safetensors` in this directory."""

from pathlib import Path


def list_pretrained_checkpoints() -> dict[str, Path]:
    """Return the path of each shipped checkpoint by its name, `MODEL.TAG`, in sorted order."""
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.safetensors"))}
