"""Writes small GGUF files with the `gguf` package."""

import struct

import gguf
import numpy as np

Type = gguf.GGMLQuantizationType


class _Writer(gguf.GGUFWriter):
    def _pack_val(self, val, vtype, add_vtype, sub_type=None):
        """The package cannot write an empty list, which a tokenizer without merges needs."""
        if val == []:
            return struct.pack("<IIQ", vtype, gguf.GGUFValueType.STRING, 0)
        return super()._pack_val(val, vtype, add_vtype, sub_type)


def write_gguf(path, metadata, tensors=None, *, per_file=0, **options):
    """A tensor is an array of floats, or a pair of a type's name and its rows as bytes. Returns the first file.

    `per_file` splits the model into files of so many tensors.
    """
    metadata = dict(metadata)
    writer = _Writer(path, metadata.pop("general.architecture", "llama"), split_max_tensors=per_file, **options)
    for key, value in metadata.items():
        kind = gguf.GGUFValueType.get_type(value)
        if isinstance(value, list) and value and type(value[0]) is int and max(value) >= 2**31:
            writer.add_key_value(key, value, kind, gguf.GGUFValueType.UINT64)
            continue
        writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if type(value) is int and value >= 0 else kind)
    for name, tensor in (tensors or {}).items():
        kind, rows = tensor if isinstance(tensor, tuple) else (None, tensor)
        writer.add_tensor(name, np.ascontiguousarray(rows), raw_dtype=kind and Type[kind])
    first = writer.format_shard_names(path)[0]
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return first


def quantised(values, kind):
    """For `write_gguf`, in a type that the package can write."""
    return kind, gguf.quantize(np.asarray(values, dtype=np.float32), Type[kind])
