"""Finds an adapter's files, and the model that it is for."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

from sooner.errors import ModelError, OptionError
from sooner.finding import hub
from sooner.finding.folder import PICKLED_FILE, SHARD_INDEX, SINGLE_FILE
from sooner.finding.lookup import find_model, model_name
from sooner.weights.lora.config import LoraConfig
from sooner.weights.safetensors_checkpoint import SafetensorsCheckpoint

Name = str | os.PathLike[str]

ADAPTER_WEIGHTS = "adapter_model.safetensors"
NO_ADAPTER = "none"
_MODEL_WEIGHTS = {SINGLE_FILE, SHARD_INDEX, PICKLED_FILE}
_SHAPING_FILES = (
    *(hub.ADAPTER_CONFIG, ADAPTER_WEIGHTS, hub.GENERATION_CONFIG),
    *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
)


@dataclass(frozen=True)
class Adapter:
    given: Name
    folder: Path
    config: LoraConfig

    @property
    def name(self) -> str:
        return model_name(self.folder)

    def open(self) -> SafetensorsCheckpoint:
        return SafetensorsCheckpoint(self.folder, [self.folder / ADAPTER_WEIGHTS])

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for path in filter(Path.exists, map(self.folder.joinpath, _SHAPING_FILES)):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def misfit(self, cause: str) -> ModelError:
        base = f" ({self.config.base:.200})" if self.config.base else ""
        return ModelError(f"the adapter {self.name} {cause}; use it with the model that it was trained on{base}")


def find_adapted(model: Name, lora: Name | None, progress: bool) -> tuple[Name, Path, Adapter | None]:
    """The base model's name, where its small files are, and its adapter. `model` may itself name an adapter."""
    folder = find_model(model, weights=False, progress=progress)
    if lora == NO_ADAPTER:
        return model, folder, None
    if not (folder / hub.ADAPTER_CONFIG).exists():
        return model, folder, None if lora is None else find_adapter(lora, progress)
    if _holds_model(model, folder):
        if lora is None:  # Nothing tells whether it has been merged into them.
            raise ModelError(
                f"{model_name(folder)} holds both weights and an adapter; "
                f"set lora={NO_ADAPTER} if it is merged into them already, or lora={model} to apply it"
            )
        return model, folder, find_adapter(lora, progress)
    if lora is not None:
        raise OptionError(
            f"{model_name(folder)} holds an adapter, and an engine takes one; drop lora, or give the base"
        )
    adapter = find_adapter(model, progress, folder)
    remedy = f"give the base model, with lora={model}"
    if not (base := adapter.config.base):
        raise ModelError(f"the adapter {adapter.name} names no base_model_name_or_path; {remedy}")
    base += f"@{adapter.config.revision}" if adapter.config.revision and not os.path.exists(base) else ""
    try:
        folder = find_model(base, weights=False, progress=progress)
    except ModelError as error:
        raise ModelError(f"the adapter {adapter.name} needs its base, but {error}, or {remedy}") from None
    if (folder / hub.ADAPTER_CONFIG).exists():
        raise ModelError(f"the base of {adapter.name}, {base}, holds an adapter too; {remedy}")
    return base, folder, adapter


def find_adapter(name: Name, progress: bool, folder: Path | None = None) -> Adapter:
    """`folder` holds its small files, if they have been found."""
    if os.path.isfile(os.path.expanduser(name)):
        raise ModelError(f"lora={name} is a file; give the folder in which PEFT saved {hub.ADAPTER_CONFIG}")
    folder = folder or find_model(name, weights=False, progress=progress)
    if not (folder / hub.ADAPTER_CONFIG).exists():
        inner = max(folder.glob(f"*/{hub.ADAPTER_CONFIG}"), key=lambda path: (len(str(path)), path), default=None)
        remedy = f"did you mean {str(inner.parent)!r}?" if inner else "give an adapter as PEFT saves it"
        raise ModelError(f"{model_name(folder)} has no {hub.ADAPTER_CONFIG}; {remedy}")
    config = LoraConfig(folder)
    if not (folder / ADAPTER_WEIGHTS).exists() and (repo := _repository(name, folder)):
        try:
            if ADAPTER_WEIGHTS in (commit := hub.Commit(repo, folder.name, is_cached=False)).names:
                commit.fetch_weights([ADAPTER_WEIGHTS], progress)
        except ModelError:
            raise
        except Exception as error:  # The Hub's client lets through whatever its transports raise.
            raise ModelError(hub.explain_failure(os.fspath(name), error, None)) from error
    if not (folder / ADAPTER_WEIGHTS).exists():
        raise ModelError(f"{model_name(folder)} lacks {ADAPTER_WEIGHTS}; save it again with PEFT's save_pretrained")
    return Adapter(name, folder, config)


def _repository(name: Name, folder: Path) -> str | None:
    """None unless it was asked for by its name on the Hub."""
    return None if os.path.isdir(os.path.expanduser(name)) else hub.repo_of(folder)


def _holds_model(name: Name, folder: Path) -> bool:
    """Trainers often save the base's config.json with an adapter, but not its weights."""
    if any((folder / file).exists() for file in _MODEL_WEIGHTS):
        return True
    if not (folder / "config.json").exists() or not (repo := _repository(name, folder)):
        return False
    try:
        return not _MODEL_WEIGHTS.isdisjoint(hub.Commit(repo, folder.name, is_cached=True).names)
    except Exception:  # Without the Hub, only the base can be had.
        return False
