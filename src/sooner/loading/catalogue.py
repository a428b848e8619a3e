"""What each model on this machine is, and whether it runs natively. No weights are read, and nothing is written."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

from sooner.errors import ModelError, SoonerError, one_line
from sooner.finding import gguf_names, hub, ollama
from sooner.finding.folder import PICKLED_FILE, config_levels, read_json, stated_dtype, weight_files
from sooner.finding.lookup import model_name
from sooner.finding.stores import Stored, stored_models
from sooner.models import modelfile
from sooner.models.architecture import Architecture
from sooner.models.generation import GenerationDefaults
from sooner.models.layout import DecoderLayout
from sooner.models.learned.checkpoints import is_learned_drafter
from sooner.models.learned.mtp_network import MtpLayout, has_mtp
from sooner.text.gguf.reader import check_supported
from sooner.text.gguf.stored import StoredTokenizer
from sooner.weights.gguf.header import read_header
from sooner.weights.opening import open_checkpoint


class Size(NamedTuple):
    """In weights, without tables that are only looked up."""

    total: int
    step: int
    """Those that a token reads."""
    head: int
    vocab_size: int


def measure(architecture: Architecture) -> Size:
    read = [matrix for matrix in architecture.outline().inventory.matrices if matrix.role != "table"]
    sizes = [(sum(part.outputs for part in one.parts) * one.inputs, one) for one in read]
    return Size(
        total=sum(size * (one.experts or 1) for size, one in sizes),
        step=sum(size * (one.chosen or 1) for size, one in sizes),
        head=architecture.config.vocab_size * architecture.config.hidden_size,
        vocab_size=architecture.config.vocab_size,
    )


@dataclass(frozen=True)
class Native:
    """What pairing needs to know of a model that the native decoder runs."""

    architecture: Architecture
    size: Size
    has_mtp: bool
    vocabulary_digest: bytes
    """Models that share it have the same vocabulary, though others may too."""


@dataclass(frozen=True, eq=False)
class Entry:
    stored: Stored
    format: str = ""
    kind: Literal["model", "drafter", "adapter"] = "model"
    native: Native | None = None
    note: str | None = None
    """Why it does not run natively, what it needs to, or what an adapter is for."""


def read_catalogue() -> list[Entry]:
    return [describe(stored) for stored in stored_models()]


def describe(stored: Stored) -> Entry:
    """Whatever is wrong with a model becomes its note."""
    entry, path = Entry(stored), stored.path
    if stored.fault:
        return replace(entry, note=brief(stored.fault, stored))
    try:
        entry = replace(entry, format="GGUF" if path.is_file() else "")
        entry = _identify_file(entry) if path.is_file() else _identify_folder(entry)
        if entry.kind == "model":
            entry = replace(entry, native=_inspect(path))
            _check_settings(stored)
    except Exception as error:  # Stores hold anything, and one odd entry must not hide the others.
        cause = str(error) if isinstance(error, SoonerError) else f"cannot be read ({one_line(error)})"
        return replace(entry, note=brief(cause, stored))
    return entry


def brief(message: str, stored: Stored) -> str:
    """An error's cause, without the model's name and the remedy."""
    names = {str(stored.path), stored.name}
    with suppress(OSError):
        names.add(model_name(stored.path))
    message = message.replace(f"{stored.path}/", "")
    for name in sorted(names, key=len, reverse=True):
        message = message.removeprefix(f"{name}: ").removeprefix(f"{name} ").replace(f" {name}", " the model")
    return message.partition("; ")[0]


def _identify_file(entry: Entry) -> Entry:
    path = entry.stored.path
    metadata = read_header(path).metadata
    from gguf.constants import LlamaFileType  # `read_header` explains if the package is missing.

    named = next(
        (kind.name.partition("_")[2] for kind in LlamaFileType if kind == metadata.get("general.file_type")), ""
    )
    entry = replace(entry, format=f"GGUF {gguf_names.quantisation(path.name) or named}".strip())
    return replace(entry, kind="adapter") if metadata.get("general.type") == "adapter" else entry


def _identify_folder(entry: Entry) -> Entry:
    folder = entry.stored.path
    if (folder / hub.ADAPTER_CONFIG).is_file():
        adapter = read_json(folder / hub.ADAPTER_CONFIG)
        base = adapter.get("base_model_name_or_path")
        return replace(entry, kind="adapter", format=str(adapter.get("peft_type", "")), note=base and f"for {base}")
    config = read_json(folder / "config.json")
    if not entry.stored.bytes:
        raise ModelError("has no weights here")
    is_pickled = weight_files(folder, pickled=True)[0].name == PICKLED_FILE
    methods = ((level.get("quantization_config") or {}).get("quant_method") for level in config_levels(config))
    dtype = next(filter(None, methods), None) or stated_dtype(config)
    entry = replace(entry, format="pickled" if is_pickled else f"safetensors {dtype}".strip())
    # Telling a pickled drafter can mean reading it whole. Only EAGLE's are pickled, and they have one layer.
    may_draft = not is_pickled or config.get("num_hidden_layers") == 1
    return replace(entry, kind="drafter") if may_draft and is_learned_drafter(folder) else entry


def _inspect(path: Path) -> Native:
    architecture = Architecture.from_folder(path)
    with open_checkpoint(path, architecture.gguf_model) as checkpoint:
        if path.is_file():
            check_supported(tokenizer := StoredTokenizer(path))
            digest = tokenizer.vocabulary_digest
        elif (path / "tokenizer.json").is_file():
            digest = hashlib.sha256((path / "tokenizer.json").read_bytes()).digest()
        else:
            raise ModelError("has no tokenizer.json")
        if "lm_head.weight" in checkpoint and any(name.endswith("embed_tokens.weight") for name in checkpoint.names):
            architecture = architecture.with_settings(tie_word_embeddings=False)  # Saves comparing the two.
        layout = DecoderLayout(architecture, checkpoint, "auto")
        layout.refuse_unused()
        mtp = None
        with suppress(ModelError):  # The model runs without a head that does not fit.
            mtp = MtpLayout(layout, "auto") if has_mtp(layout) else None
    return Native(architecture, measure(architecture), mtp is not None, digest)


def _check_settings(stored: Stored) -> None:
    if manifest := ollama.manifest_of(stored.name, stored.path):
        template = StoredTokenizer(stored.path).templates or modelfile.stand_in_template(manifest, stored.path)
        modelfile.check_template(manifest, (), has_jinja=bool(template))
        modelfile.with_parameters(GenerationDefaults.from_settings({}, {}, stored.name), manifest, ())
