"""The safetensors container: an 8-byte length, a JSON header, then the tensors end to end.

The safetensors library is not used here. It maps the whole file when reading and cannot fill an existing array;
when writing it needs every tensor contiguous at once, and the checksums before the first byte is written.
"""

import json
import math
import zlib
from collections.abc import Mapping
from typing import Any, BinaryIO

from ort_trainer.checkpoint._dtypes import CODES, as_bytes, code_of
from ort_trainer.checkpoint._schema import MAX_HEADER_BYTES, BadFileError, damaged
from ort_trainer.checkpoint._stored import AnyArray, Source, StoredArray, chunks

METADATA_KEY = "__metadata__"
LENGTH_BYTES = 8
_MAX_AXES = 65  # NumPy's limit, and one more for the bytes of a type that has no code

Layout = dict[str, dict[str, Any]]


def lay_out(tensors: Mapping[str, AnyArray]) -> Layout:
    """Returns each tensor's header entry, in file order. The widest types go first, which keeps all aligned."""
    layout = {}
    offset = 0
    for name, array in sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize):
        code = code_of(array.dtype)
        shape = list(array.shape)
        if code is None:
            code = "U8"
            shape.append(array.dtype.itemsize)
        layout[name] = {"dtype": code, "shape": shape, "data_offsets": [offset, offset + array.nbytes]}
        offset += array.nbytes
    return layout


def pack_header(layout: Layout, metadata: dict[str, str]) -> bytes:
    text = json.dumps({METADATA_KEY: metadata, **layout}, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(LENGTH_BYTES, "little") + text


def write_tensors(file: BinaryIO, tensors: Mapping[str, AnyArray], metadata: dict[str, str]) -> None:
    """Writes a plain safetensors file."""
    layout = lay_out(tensors)
    file.write(pack_header(layout, metadata))
    for name in layout:
        for chunk in chunks(tensors[name]):
            file.write(as_bytes(chunk).data)


def read_tensors(source: Source) -> dict[str, StoredArray]:
    """Returns the tensors of a plain safetensors file. Raises CheckpointError."""
    try:
        layout, _, data_start = read_header(source)
        return locate_tensors(source, layout, data_start)
    except BadFileError as error:
        raise error.about(source.name) from None


def checksum(array: AnyArray, *, copy_to: BinaryIO | None = None) -> str:
    """Returns the CRC-32 of the array's bytes, which can be written out in the same pass."""
    crc = 0
    for chunk in chunks(array):
        data = as_bytes(chunk).data
        crc = zlib.crc32(data, crc)
        if copy_to is not None:
            copy_to.write(data)
    return f"{crc:08x}"


def read_header(source: Source) -> tuple[Layout, dict[str, str], int]:
    """Returns the unchecked tensor entries, the metadata, and the offset at which the tensors start."""
    length = int.from_bytes(source.read(0, LENGTH_BYTES), "little")
    if length > MAX_HEADER_BYTES:
        raise damaged(f"its header claims {length:,} bytes, over the limit of {MAX_HEADER_BYTES:,}")
    if LENGTH_BYTES + length > source.size:
        raise _truncated(source, LENGTH_BYTES + length)
    text = source.read(LENGTH_BYTES, length).rstrip(b" ")
    header = parse_json(text, "header")
    if not isinstance(header, dict) or not text.endswith(b"}"):
        raise damaged("its header is not a JSON object padded with spaces")
    metadata = header.pop(METADATA_KEY, None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise damaged("its metadata is not a table of strings")
    return header, metadata, LENGTH_BYTES + length


def parse_json(text: str | bytes, what: str) -> Any:
    try:
        return json.loads(text.decode() if isinstance(text, bytes) else text)
    except RecursionError:
        raise damaged(f"its {what} is nested too deeply") from None
    except ValueError:
        raise damaged(f"its {what} is not valid JSON") from None


def locate_tensors(source: Source, layout: Layout, data_start: int) -> dict[str, StoredArray]:
    """Returns the tensors in file order, once it is certain that they cover the rest of the file exactly."""
    found = [(name, _locate(source, name, entry, data_start)) for name, entry in layout.items()]
    found.sort(key=lambda item: (item[1].offset, item[1].nbytes))
    end = data_start
    for name, tensor in found:
        if tensor.offset != end:
            raise damaged(f"tensor {name!r} does not start where the one before it ends")
        end += tensor.nbytes
    if end > source.size:
        raise _truncated(source, end)
    if end < source.size:
        raise damaged(f"{source.size - end:,} extra bytes follow its last tensor")
    return dict(found)


def _locate(source: Source, name: str, entry: object, data_start: int) -> StoredArray:
    match entry:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [start, end]} if (
            code in CODES
            and len(shape) <= _MAX_AXES
            and all(type(number) is int and 0 <= number < 2**63 for number in (*shape, start, end))
        ):
            tensor = StoredArray(source, data_start + start, tuple(shape), code)
            # NumPy refuses an enormous shape even if another axis is empty.
            if tensor.nbytes == end - start and math.prod(filter(None, shape)) < 2**59:
                return tensor
    raise damaged(f"the type, shape and offsets of tensor {name!r} do not fit together")


def _truncated(source: Source, needed: int) -> BadFileError:
    return damaged(f"it is truncated, with {source.size:,} bytes where at least {needed:,} are needed")
