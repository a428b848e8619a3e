"""Finds a model's largest table, which the converter can write to a file of its own."""

from contextlib import suppress

from sooner.errors import ModelError
from sooner.finding.lookup import model_name
from sooner.weights.gguf.header import Header, read_header

TABLE = "per_layer_token_embd.weight"


def with_table(model: Header, architecture: str) -> Header:
    """The table's file lies beside the model's, and has its name and settings."""
    path, found = model.files[0], []
    keys = ["general.name", *(key for key in model.metadata if key.startswith(f"{architecture}."))]
    for candidate in sorted(path.parent.glob("*[Pp][Ll][Ee]*.gguf")):
        with suppress(ModelError):
            header = read_header(candidate)
            if [*header.tensors] == [TABLE] and all(
                header.metadata.get(key) == model.metadata.get(key) for key in keys
            ):
                found.append(header)
    twin = [header for header in found if f"no-{header.files[0].name}" == path.name]
    if not found:
        raise ModelError(f"{model_name(path)} lacks the table {TABLE}; put its ple-*.gguf file in {path.parent}")
    if len(found) > 1 and not twin:
        names = " and ".join(header.files[0].name for header in found[:2])
        raise ModelError(f"{names} both hold a table for {model_name(path)}; keep one of them in {path.parent}")
    [table] = twin or found
    return Header((*model.files, *table.files), model.metadata, {**model.tensors, **table.tensors})
