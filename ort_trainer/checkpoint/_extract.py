"""Copies a checkpoint's weights to a plain safetensors file."""

from collections.abc import Sequence
from pathlib import Path

from ort_trainer._base.atomic import atomic_write
from ort_trainer._base.errors import CheckpointError
from ort_trainer.checkpoint import _container
from ort_trainer.checkpoint._dtypes import code_of
from ort_trainer.checkpoint._read import open_checkpoint
from ort_trainer.checkpoint._summary import frozen_totals


def extract_weights(paths: Sequence[Path], out: Path, *, overwrite: bool) -> tuple[int, int]:
    """Writes the weights of one checkpoint, or of its shards, and counts them and the frozen ones that it lacks.

    A tied weight is written under each of its names, which `Module.load_state_dict` expects.
    """
    if out.suffix.lower() == ".onnx":
        raise CheckpointError(
            f"{out} would hold weights in the safetensors format, and no ONNX model. End its name in .safetensors. "
            "For a model, load the checkpoint into a trainer and call export_for_inference."
        )
    if out.exists() and any(path.exists() and out.samefile(path) for path in paths):
        raise CheckpointError(f"{out} is the checkpoint itself. Choose another output file.")
    with open_checkpoint(*paths) as state:
        weights = state["model"]["full_precision"]
        for name, array in weights.items():
            if code_of(array.dtype) is None or name == _container.METADATA_KEY:
                raise CheckpointError(f"safetensors cannot hold {name!r} ({array.dtype}). Use checkpoint.load instead.")
        if not out.parent.exists():
            out.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(out, overwrite=overwrite) as temporary, temporary.open("wb") as file:
            _container.write_tensors(file, weights, {"format": "pt"})  # transformers looks for this mark
        return len(weights), frozen_totals(state)["tensors"]
