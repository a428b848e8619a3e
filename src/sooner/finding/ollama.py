"""Ollama's store, read in place: a manifest for each name, and blobs that manifests share."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from sooner.errors import ModelError, one_line

SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")
_HOST, _NAMESPACE, _TAG = "registry.ollama.ai", "library", "latest"
_NAME = re.compile(r"(?:(?:(\w[\w.:-]*)/)?(\w[\w-]*)/)?(\w[\w.-]*)(?::(\w[\w.-]*))?", re.ASCII)
_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
_LAYER_PREFIX = "application/vnd.ollama.image."
_KNOWN_LAYERS = (
    "model",
    "params",
    "system",
    "messages",
    "template",
    "prompt",
    "license",
    "projector",
    "draft",
    "embed",
)
_MOST_BYTES = 16 << 20


@dataclass(frozen=True)
class Manifest:
    store: Path
    path: Path

    @property
    def name(self) -> str:
        """As `ollama list` shows it."""
        host, namespace, model, tag = self.path.parts[-4:]
        prefix = f"{host}/{namespace}/" if host != _HOST else f"{namespace}/" if namespace != _NAMESPACE else ""
        return f"{prefix}{model}:{tag}"

    def weights(self) -> Path:
        """Refuses a model that is more than one GGUF file."""
        kinds = [kind for kind, _ in self._layers]
        if "adapter" in kinds:
            raise ModelError(f"{self.name} has an ADAPTER, which is not supported; run the model that it was made from")
        if "tensor" in kinds:
            raise ModelError(f"{self.name} is in Ollama's format for MLX, not GGUF; pull a tag that is GGUF")
        if unknown := [kind for kind in kinds if kind not in _KNOWN_LAYERS]:
            raise ModelError(f"{self.name} has a layer of the unknown kind {unknown[0]!r:.80}; use another model")
        if not kinds:
            raise ModelError(f"{self.name} has no weights, as it runs in Ollama's cloud; pull a tag that runs locally")
        if kinds.count("model") != 1:
            raise ModelError(f"{self.name} has {kinds.count('model')} files of weights, not one; use another model")
        if not os.path.isfile(blob := self._blob(self.layer("model"))):
            raise self._damaged(f"lacks its weights, {blob}")
        return blob

    def layer(self, kind: str) -> Mapping[str, Any]:
        """Empty if there is none. As in Ollama, the last one counts."""
        return dict(self._layers).get(kind, {})

    def text(self, kind: str) -> str:
        return self._read(self._blob(layer)).decode(errors="replace") if (layer := self.layer(kind)) else ""

    def value(self, kind: str, expected: type) -> Any:
        return self._parse(self._blob(layer), expected) if (layer := self.layer(kind)) else expected()

    @property
    def config(self) -> Mapping[str, Any]:
        listed = self._content.get("config")
        return self._parse(self._blob(listed), dict) if isinstance(listed, dict) and listed.get("digest") else {}

    @cached_property
    def _content(self) -> Any:
        return self._parse(self.path, dict)

    @cached_property
    def _layers(self) -> list[tuple[str, Mapping[str, Any]]]:
        layers = self._content.get("layers", False)
        if not isinstance(layers, list | None) or not all(isinstance(layer, dict) for layer in layers or []):
            raise self._damaged("has a manifest without a list of layers")
        return [(str(layer.get("mediaType")).removeprefix(_LAYER_PREFIX), layer) for layer in layers or []]

    def _blob(self, layer: Mapping[str, Any]) -> Path:
        if not (digest := _DIGEST.fullmatch(str(layer.get("digest")))):
            raise self._damaged("has a manifest with a malformed digest")
        return self.store / "blobs" / f"sha256-{digest[1]}"

    def _parse(self, path: Path, expected: type) -> Any:
        try:
            value = json.loads(self._read(path))
        except (ValueError, RecursionError) as error:
            raise self._damaged(f"has damaged JSON in {path} ({one_line(error)})") from None
        if not isinstance(value, expected):
            raise self._damaged(f"has JSON of the wrong kind in {path}")
        return value

    def _read(self, path: Path) -> bytes:
        try:
            if not path.is_file() or path.stat().st_size > _MOST_BYTES:
                raise self._damaged(f"has a missing or damaged part, {path}")
            return path.read_bytes()
        except OSError as error:
            raise ModelError(f"cannot read {path} ({error.strerror}); check the file and its permissions") from None

    def _damaged(self, fault: str) -> ModelError:
        return ModelError(f"{self.name} {fault}; run `ollama pull {self.name}`")


def stores() -> list[Path]:
    if chosen := os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'"):
        return [Path(os.path.expanduser(chosen))]
    return [Path(os.path.expanduser("~/.ollama/models")), SERVICE_STORE]


def manifests(store: Path) -> Iterator[Manifest]:
    with suppress(OSError):
        yield from (Manifest(store, path) for path in sorted(store.glob("manifests/*/*/*/[!.]*")))


def find(name: str) -> Manifest | None:
    """As in Ollama, case does not matter."""
    if not (parsed := _NAME.fullmatch(name)):
        return None
    wanted = [
        (part or usual).lower() for part, usual in zip(parsed.groups(), (_HOST, _NAMESPACE, "", _TAG), strict=True)
    ]
    listed = (manifest for store in stores() for manifest in manifests(store))
    return next((one for one in listed if [part.lower() for part in one.path.parts[-4:]] == wanted), None)


def manifest_of(given: object, path: Path) -> Manifest | None:
    """That through which the name `given` led to `path`. Manifests that share weights differ in their settings."""
    manifest = find(given) if isinstance(given, str) and path.parent.name == "blobs" else None
    return manifest if manifest and path.parent.parent == manifest.store else None


def name_of_blob(path: Path) -> str | None:
    """Of several, that of a model that was not made from another, and whose tag says most."""
    if path.parent.name != "blobs":
        return None
    owners = []
    for manifest in manifests(path.parent.parent):
        with suppress(ModelError):
            owners += [manifest] * (manifest.weights() == path)
    return min(owners, key=lambda one: ("from" in one.layer("model"), one.path.name == _TAG)).name if owners else None


def is_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def other_tags(model: str) -> list[str]:
    names = [one.name for store in stores() for one in manifests(store)]
    return [name for name in names if name.lower().rpartition(":")[0] == model.lower()]


def explain_absence(name: str) -> str:
    for store in stores():
        try:
            os.listdir(store / "manifests")
        except PermissionError:
            return f"Ollama's store {store} cannot be read; join the group that owns it, or set OLLAMA_MODELS"
        except OSError:
            continue
    others = other_tags(name.rpartition(":")[0])
    remedy = f"use {' or '.join(others)}" if others else "set OLLAMA_MODELS if its store is elsewhere"
    return f"{name!r} is not a file or in Ollama's store; run `ollama pull {name}`, or {remedy}"
