"""Reads what PyTorch's newer exporter notes about the tensors of a file."""

import re

import onnx_ir as ir

_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"


def declared_tensors(graph: ir.Graph, kinds: str) -> set[str]:
    """The names of the module's tensors whose kind matches a pattern, such as PARAMETER or BUFFER."""
    entries = re.findall(rf"^(\S+): (?:{kinds}) target='(.*?)'", graph.metadata_props.get(_SIGNATURE, ""), re.MULTILINE)
    return {name for entry in entries for name in entry}


def folded_from(value: ir.Value) -> set[str]:
    """The names of the tensors that the exporter has computed this one from."""
    return set(re.findall(r"'(.*?)'", value.metadata_props.get(_FOLDED_FROM, "")))
