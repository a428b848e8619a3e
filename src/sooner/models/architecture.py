"""What a model is, from its config.json or its GGUF metadata alone."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from sooner.errors import ModelError, OptionError
from sooner.finding.folder import read_json
from sooner.finding.lookup import model_name
from sooner.layers.builder import WHOLE, Builder, Shard
from sooner.layers.rope import UnsupportedSettingError
from sooner.models.config import Config
from sooner.models.registry import Build, Family, families
from sooner.models.transformer import Transformer
from sooner.weights.gguf import model as gguf
from sooner.weights.quantised.config import read_quantisation
from sooner.weights.wanted import Inventory, Supplier

_WRAPPER_RENAMES = {"model.language_model.": "model.", "language_model.": ""}
"""A language model that was taken out of its wrapper is saved with these names too."""


class UnsupportedArchitectureError(ModelError):
    """The model may be sound, but the native decoder does not implement it."""


class Outline(NamedTuple):
    """A model without its weights."""

    network: Transformer
    inventory: Inventory
    builder: Builder
    """With all that the layers have declared to it."""


@dataclass(frozen=True)
class Architecture:
    family: Family
    config: Config
    renames: Mapping[str, str]
    _build: Build
    is_quantised: bool = False
    gguf_model: gguf.GgufModel | None = None
    """The file that it was read from, if that is GGUF."""

    @classmethod
    def from_folder(cls, folder: Path) -> Self:
        """Builds it once without weights, which checks every setting that it reads."""
        path, file = folder / "config.json", gguf.read_model(folder) if folder.is_file() else None
        stored = file.settings if file else read_json(path)
        family, build, text = _find_family(folder, stored)
        quantisation = read_quantisation(folder, stored)
        is_quantised = file.is_quantised if file else bool(quantisation and quantisation.schemes)
        settings, renames = family.complete(text), {**_WRAPPER_RENAMES, **family.renames}
        if text is not stored:
            settings["tie_word_embeddings"] = stored.get("tie_word_embeddings", True) or text.get("tie_word_embeddings")
        try:
            architecture = cls(family, Config(settings), renames, build, is_quantised, file)
            if not architecture.outline().builder.caches:
                raise UnsupportedSettingError("no layer of attention")
        except UnsupportedSettingError as error:
            if file:
                raise gguf.unsupported(folder, error) from None
            raise UnsupportedArchitectureError(
                f"{model_name(folder)} has {error}; the native decoder lacks that, so use backend=transformers"
            ) from None
        except OptionError as error:
            if file:
                raise gguf.inconsistent(folder, error) from None
            raise ModelError(f"{path}: {error}; correct the file or use another model") from None
        return architecture

    def with_settings(self, **changes: Any) -> Self:
        return replace(self, config=self.config.replace(**changes))

    def outline(self, shard: Shard = WHOLE) -> Outline:
        builder = self._builder(inventory := Inventory(), shard)
        return Outline(self._build(self.config, builder), inventory, builder)

    def build(self, supplier: Supplier, shard: Shard = WHOLE) -> Transformer:
        return self._build(self.config, self._builder(supplier, shard))

    def _builder(self, supplier: Supplier, shard: Shard) -> Builder:
        return Builder(supplier, self.config.hidden_size, self.config.norm_eps, shard)


def _find_family(folder: Path, stored: Mapping[str, Any]) -> tuple[Family, Build, Mapping[str, Any]]:
    """Also gives the part of the configuration that describes the language model."""
    kind, classes, text = stored.get("model_type"), stored.get("architectures"), stored.get("text_config")
    name = classes[0] if isinstance(classes, list) and classes else None
    is_wrapper = isinstance(text, dict) and any(kind in family.wrappers for family, _ in families().values())
    text = text if is_wrapper and text is not None else stored
    # Classifiers and drafter heads share their model_type with the language model.
    stem = str(kind).removesuffix("_text").replace("_", "")
    generates = not name or str(name).lower().replace("_", "") in (
        f"{stem}forcausallm",
        f"{stem}forconditionalgeneration",
    )
    family, build = families().get(str(text.get("model_type", f"{kind}_text")), (None, None))
    if family and build and generates and (not is_wrapper or kind in family.wrappers):
        return family, build, text
    described = f"has architecture {name or kind!r}" if name or kind else "names no architecture in config.json"
    known = dict.fromkeys(family.name for family, _ in families().values())
    raise UnsupportedArchitectureError(f"{model_name(folder)} {described}; use a language model of {', '.join(known)}")
