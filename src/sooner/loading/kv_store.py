"""Opens the KV store, with a key that covers everything on which a page's bits depend."""

import hashlib
import json
from functools import cache
from pathlib import Path

import numpy as np
import torch

from sooner.backends.variants import kernels_file
from sooner.cache.disk.folder import Folder
from sooner.cache.disk.store import DiskStore
from sooner.cache.paging import Paging
from sooner.cache.windows import WindowPaging
from sooner.errors import OptionError
from sooner.loading.models import Loaded
from sooner.models.decoder import Decoder
from sooner.models.devices import CPU
from sooner.models.sources import Source
from sooner.options import KV_STORE_GB, Options
from sooner.system import hardware
from sooner.weights.room import GB

_ARITHMETIC_PACKAGES = ("backends", "cache", "layers", "models", "weights")


def open_folder(target: Source, device: torch.device, options: Options) -> Folder | None:
    """None if the store is off."""
    if options.kv_store is None:
        return None
    if target.architecture is None:
        raise OptionError(f"kv_store needs the native decoder, and transformers runs {target.name}; drop it")
    if options.backend == "reference":
        raise OptionError("kv_store needs exact arithmetic, which backend=reference lacks; drop one of them")
    if device != CPU or options.backend == "triton":
        raise OptionError("the GPU back end lacks kv_store; drop it, or use device=cpu")
    if options.tensor_parallel > 1:
        raise OptionError("kv_store does not work with tensor_parallel; drop one of them, or use replicas")
    return Folder(options.kv_store, int((options.kv_store_gb or KV_STORE_GB) * GB))


def open_store(folder: Folder, loaded: Loaded, paging: Paging, threads: int) -> DiskStore:
    """While the checkpoint is open, and once the pools are allocated."""
    decoder, layout = loaded.models[0], loaded.layout
    assert isinstance(decoder, Decoder)
    assert layout
    identity = {
        "weights": (layout.checkpoint.fingerprint(), layout.checkpoint.stamps),
        "settings": layout.config.settings,
        "formats": (layout.weights, layout.kv_cache_dtype, layout.shard.size),
        "kernels": (loaded.backend.description, _build()),
        # The libraries convert weights, and processors may round their bfloat16 products differently.
        "libraries": (torch.__version__, np.__version__, hardware.processor_name()),
    }
    pages, side = decoder.memory(has_window_pool=isinstance(paging, WindowPaging))
    return DiskStore(folder, json.dumps(identity, sort_keys=True, default=str), paging, pages, side, threads)


@cache
def _build() -> str:
    """Of the code itself, since nobody could be trusted to count each change of a rounding."""
    root, digest = Path(__file__).parents[1], hashlib.sha256(kernels_file().read_bytes())
    packages = (path for name in _ARITHMETIC_PACKAGES for path in (root / name).rglob("*.py"))
    for path in sorted([root / "arithmetic.py", *packages]):
        digest.update(path.read_bytes())
    return digest.hexdigest()
