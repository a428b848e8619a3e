"""The draft model that `--method distill` starts from, and the folder that it becomes."""

import copy
import importlib.util
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import SafetensorError

from sooner.errors import FileError, ModelError, OptionError, one_line
from sooner.finding.folder import read_optional_json
from sooner.finding.hub import ADAPTER_CONFIG
from sooner.finding.lookup import find_model
from sooner.models.devices import free_memory
from sooner.models.learned.checkpoints import is_learned_drafter
from sooner.models.sources import Source, check_tokenizers, inspect_model
from sooner.options import ALL_SETTINGS, Options
from sooner.system.files import replacing
from sooner.train.folders import make_folder
from sooner.weights.quantised.config import read_quantisation
from sooner.weights.room import GB

_COPIED_FILES = ("tokenizer*", "special_tokens_map.json", "chat_template.*", "generation_config.json", "LICENSE*")
_TRAINING_BYTES = 16
"""For each trained weight, beside itself: its gradient, two moments, and the copy that is saved."""


class TunableModel:
    """transformers runs it, since that has gradients for every family, and writes what it can read again."""

    def __init__(self, name: str, target: Source, options: Options) -> None:
        source = _inspect(name, target, options)
        from sooner.models.pretrained import load_pretrained

        self.name, self._folder = source.name, source.fetch_weights(options.progress)
        self.module = load_pretrained(self._folder, "auto", "cpu", is_draft=True)
        self._stored_type = self.module.dtype
        self.module.float().requires_grad_(False).get_decoder().requires_grad_(True)
        # Few answers hold few of the tokens, and the tables would forget the rest.
        for table in (self.module.get_input_embeddings(), self.module.get_output_embeddings()):
            table.requires_grad_(False)

    @property
    def parameters(self) -> dict[str, torch.Tensor]:
        return {name: one for name, one in self.module.named_parameters() if one.requires_grad}

    def check_room(self, device: torch.device) -> None:
        needed = _TRAINING_BYTES * sum(one.numel() for one in self.parameters.values())
        free = free_memory(device)
        if needed > free:
            raise ModelError(
                f"tuning {self.name} needs {needed / GB:.1f} GB of memory, and {free / GB:.1f} GB is free; "
                "free some, or give a smaller model as --init"
            )

    def write(self, folder: Path) -> None:
        """In the type that it came in."""
        from sooner.models.pretrained import quietly

        make_folder(folder)
        try:
            with tempfile.TemporaryDirectory(prefix=".", dir=folder) as staging, quietly():
                copy.deepcopy(self.module).to("cpu", self._stored_type).save_pretrained(staging)
                files = [*Path(staging).iterdir(), *(one for kind in _COPIED_FILES for one in self._folder.glob(kind))]
                for name, path in {one.name: one for one in files if one.is_file()}.items():
                    with path.open("rb") as original, replacing(folder / name) as file:
                        shutil.copyfileobj(original, file)
        except (OSError, SafetensorError) as error:
            raise FileError(f"cannot save {folder} ({one_line(error)}); free some space, or check the folder") from None


def _inspect(name: str, target: Source, options: Options) -> Source:
    folder = find_model(name, weights=False, progress=options.progress)
    remedy = "give a model with safetensors in bfloat16, float16 or float32 as --init"
    if folder.is_file():
        raise OptionError(f"{name} is a GGUF file, which cannot be tuned; {remedy}")
    if (folder / ADAPTER_CONFIG).exists():
        raise OptionError(f"{name} holds an adapter, which cannot be tuned; merge it, and {remedy}")
    if is_learned_drafter(folder):
        raise OptionError(f"{name} is a drafter, not a language model; drop --method to fine-tune it")
    if quantisation := read_quantisation(folder, read_optional_json(folder / "config.json")):
        raise OptionError(f"{name} is quantised with {quantisation.method}, which cannot be tuned; {remedy}")
    if importlib.util.find_spec("transformers") is None:
        raise ModelError("--method distill needs transformers; install it with: pip install 'transformers>=5.27'")
    source = inspect_model(name, "auto", replace(options, ignore_settings=ALL_SETTINGS, lora=None, backend="auto"))
    check_tokenizers(target, source)
    return source
