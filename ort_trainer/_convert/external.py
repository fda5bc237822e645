"""Finds the tensors that a model keeps in other files."""

import os
from pathlib import Path

import onnx_ir as ir


def link_external_data(model: ir.Model, path: Path | None) -> None:
    """Raises ValueError for data that is missing. Initializers are read when first used, and attributes at once.

    Without a path, as for a proto, the files are looked for in the working folder.
    """
    for graph in all_graphs(model):
        for value in graph.initializers.values():
            if isinstance(value.const_value, ir.ExternalTensor):
                value.const_value = _located(value.const_value, path)
        for node in graph:
            for name, found in list(node.attributes.items()):
                if isinstance(found.value, ir.ExternalTensor):
                    (loaded,) = ir.external_data.convert_tensors_from_external([_located(found.value, path)])
                    node.attributes[name] = ir.AttrTensor(name, loaded)


def external_files(model: ir.Model) -> set[Path]:
    tensors = (value.const_value for graph in all_graphs(model) for value in graph.initializers.values())
    return {Path(tensor.path) for tensor in tensors if isinstance(tensor, ir.ExternalTensor)}


def all_graphs(model: ir.Model) -> list[ir.Graph]:
    """The main graph, the functions and their subgraphs."""
    tops = (model.graph, *(function.graph for function in model.functions.values()))
    return [graph for top in tops for graph in (top, *top.subgraphs())]


def _located(tensor: ir.ExternalTensor, model: Path | None) -> ir.ExternalTensor:
    """A model must not draw just any file into a converted one, so the data has to lie in the model's own folder."""
    location, folder = os.fspath(tensor.location), Path.cwd() if model is None else model.absolute().parent
    # In a Hugging Face cache, the model and its data are both links into one other folder.
    folders = [folder.resolve(), *([] if model is None else [model.resolve().parent])]
    path = next((found for home in folders if (found := (home / location).resolve()).is_file()), None)
    if path is None:
        raise ValueError(f"its weights are in {location!r}, and there is no such file in {str(folder)!r}")
    if not any(path.is_relative_to(home) for home in folders):
        raise ValueError(f"its weights file {location!r} lies outside its folder. Move the file itself beside it")
    status = path.stat()
    if status.st_nlink > 1:
        raise ValueError(f"its weights file {location!r} is a hard link, which ONNX refuses. Make it a copy")
    if status.st_size < (tensor.offset or 0) + tensor.nbytes:
        raise ValueError(f"its weights file {location!r} is cut short")
    if tensor.length not in (None, 0, tensor.nbytes):
        raise ValueError(f"the data of {tensor.name!r} does not fit its shape {tensor.shape}")
    return ir.ExternalTensor(
        path.name,
        tensor.offset,
        tensor.nbytes,
        tensor.dtype,
        shape=tensor.shape,
        name=str(tensor.name),
        doc_string=tensor.doc_string,
        metadata_props=tensor.metadata_props,
        base_dir=path.parent,
    )
