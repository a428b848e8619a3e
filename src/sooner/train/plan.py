"""What every stage of a training job works from: the model, the data, the method and the clock."""

import math
import time
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, Protocol

from sooner.errors import FileError, ModelError, OptionError
from sooner.models.devices import choose_device
from sooner.models.learned.layout import LearnedLayout
from sooner.models.sources import Source, inspect_model
from sooner.options import Options
from sooner.speculation.draft_choices import ModelChoice
from sooner.speculation.learned_setup import is_learned, open_layout
from sooner.train import blueprint
from sooner.train.corpus import Corpus
from sooner.train.export import settings_of
from sooner.train.folders import has_content
from sooner.train.recipe import DISTILL, KINDS, Recipe
from sooner.train.tunable_model import TunableModel
from sooner.weights.opening import open_checkpoint


class Display(Protocol):
    def note(self, line: str) -> None: ...

    def progress(self, label: str, done: float, total: float) -> None: ...


class Plan:
    def __init__(self, recipe: Recipe, engine: Mapping[str, Any], display: Display, stack: ExitStack) -> None:
        """Checks all that can be checked, and writes nothing. Checkpoints stay open as long as `stack`."""
        self.recipe, self.engine, self.display, self.stack = recipe, engine, display, stack
        self.started = time.perf_counter()
        self.budget = 60 * recipe.minutes if recipe.minutes else math.inf
        if has_content(recipe.out) and not (recipe.work / "run.json").exists():
            raise FileError(f"{recipe.out} holds other files; choose an empty or new folder for --out")
        options = Options.from_keywords(dict(engine))
        self.source = source = inspect_model(recipe.model, options.weights, options, options.tokenizer)
        if source.architecture is None:
            raise ModelError(
                f"training needs the native decoder, which does not run {source.name}; use a draft model as it is"
            )
        self.config, self.device = source.architecture.config, choose_device(options, [source.architecture])
        self.max_length = min(recipe.max_length, self.config.max_positions)
        self.corpus = Corpus(recipe, source.tokenizer, self.max_length, self.config.vocab_size)

        self.init = self.draft_model = None
        if recipe.init and recipe.method == DISTILL:
            self.draft_model = TunableModel(recipe.init, source, options)
            self.draft_model.check_room(self.device)
        elif recipe.init:
            self.init = open_trainable(recipe.init, source, stack, options.progress)
        found = self.init and next(name for name, kind in KINDS.items() if kind == self.init.config.kind)
        if found and recipe.method not in (None, found):
            raise OptionError(f"{recipe.init} is a {found} drafter, not {recipe.method}; drop --method")
        self.method: str = found or recipe.method or "eagle3"  # type: ignore[assignment, unused-ignore]
        self.init_settings = settings_of(self.init) if self.init else None
        self.feature_layers = list(
            self.init.config.feature_layers if self.init else blueprint.choose_feature_layers(recipe, self.config)
        )
        self.folder = source.fetch_weights(options.progress)
        self.target = source.lay_out(open_checkpoint(self.folder), stack)

    def elapsed(self) -> float:
        return time.perf_counter() - self.started


def open_trainable(name: str, target: Source, stack: ExitStack, progress: bool) -> LearnedLayout:
    choice = ModelChoice(name)
    layout = open_layout(choice, target, stack, progress) if is_learned(choice, progress) else None
    if not isinstance(layout, LearnedLayout) or layout.config.kind not in KINDS.values():
        raise OptionError(f"{name} is no EAGLE-3, DFlash or DSpark drafter; give one of those, or use --method distill")
    return layout
