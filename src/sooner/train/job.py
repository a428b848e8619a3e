"""A whole training job: answers, cache, drafter, training and the final measurement. Each stage can resume."""

import math
import shutil
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any, Protocol

import torch

from sooner import plotting
from sooner.errors import FileError, ModelError, OptionError
from sooner.files import write_atomically
from sooner.loading.assembly import assemble
from sooner.loading.budget import GB
from sooner.loading.devices import choose_device
from sooner.loading.draft_choices import ModelChoice
from sooner.loading.learned import is_learned, open_layout
from sooner.loading.sources import inspect_model
from sooner.models.checkpoint import Checkpoint
from sooner.models.folder import find_model
from sooner.models.layout import DecoderLayout
from sooner.options import Options
from sooner.train import blueprint, report
from sooner.train.cache import HELD_OUT, TRAINING, Cache, bytes_per_token, list_entries, read_texts
from sooner.train.corpus import Corpus
from sooner.train.export import Exporter, settings_of
from sooner.train.folders import claim_folder, has_content
from sooner.train.harvest import Harvest, Recorder
from sooner.train.recipe import KINDS, Recipe
from sooner.train.student import Student
from sooner.train.team import Team, joining, local_device
from sooner.train.trainer import History, Trainer

FORMAT = 1
ANSWERS_UNTIL, TRAINING_UNTIL = 0.4, 0.95
"""Shares of the time budget."""
MEASURED_PROMPTS, MEASURED_TOKENS = 8, 96
_RESUMED_WITH = (
    "method",
    "init",
    "layers",
    "block_size",
    "vocab_size",
    "epochs",
    "batch_tokens",
    "learning_rate",
    "unroll",
)
_CACHED_WITH = ("seed", "temperature", "max_tokens")


class Display(Protocol):
    def note(self, line: str) -> None: ...

    def progress(self, label: str, done: float, total: float) -> None: ...


def train(recipe: Recipe, engine: Mapping[str, Any], display: Display) -> report.Measurement | None:
    """`engine` holds the target's options. Under `torchrun`, only the first rank gets a measurement."""
    with ExitStack() as stack:
        job = _Job(recipe, {**engine, "device": local_device(engine.get("device", "auto"))}, display, stack)
        with joining(job.device) as team:
            history = job.train(team, job.fill_cache(team))
    return job.conclude(history) if team.leads else None


class _Job:
    def __init__(self, recipe: Recipe, engine: Mapping[str, Any], display: Display, stack: ExitStack) -> None:
        """Checks all that can be checked, and writes nothing."""
        self._recipe, self._engine, self._display, self._stack = recipe, engine, display, stack
        self._started = time.perf_counter()
        self._budget = 60 * recipe.minutes if recipe.minutes else math.inf
        if has_content(recipe.out) and not (recipe.work / "run.json").exists():
            raise FileError(f"{recipe.out} holds other files; choose an empty or new folder for --out")
        options = Options.from_keywords(dict(engine))
        self._source = source = inspect_model(recipe.model, options.weights, options, options.tokenizer)
        if source.config is None:
            raise ModelError(f"a drafter needs the native decoder, which does not run {source.name}; use a draft model")
        self._config, self.device = source.config, choose_device(options)
        self._max_length = min(recipe.max_length, self._config.max_positions)
        self._corpus = Corpus(recipe, source.tokenizer, self._max_length, self._config.vocab_size)

        if recipe.init and not is_learned(ModelChoice(recipe.init), options.progress):
            raise OptionError(f"{recipe.init} is no EAGLE-3, DFlash or DSpark drafter; give one of those as --init")
        self._init = open_layout(ModelChoice(recipe.init), source, stack, options.progress) if recipe.init else None
        found = self._init and next(name for name, kind in KINDS.items() if kind == self._init.config.kind)
        if found and recipe.method not in (None, found):
            raise OptionError(f"{recipe.init} is a {found} drafter, not {recipe.method}; drop --method")
        self._method: str = found or recipe.method or "eagle3"  # type: ignore[assignment, unused-ignore]
        self._settings = settings_of(self._init) if self._init else None
        self._layers = list(
            self._init.config.feature_layers if self._init else blueprint.choose_feature_layers(recipe, self._config)
        )
        self._folder = find_model(recipe.model, progress=options.progress)
        self._target = DecoderLayout(self._config, stack.enter_context(Checkpoint(self._folder)), "auto")

    def fill_cache(self, team: Team) -> Cache:
        recipe, corpus, asked = self._recipe, self._corpus, asdict(self._recipe)
        origin = {"model": self._target.fingerprint(), "data": corpus.fingerprint, "feature_layers": self._layers}
        origin |= {name: asked[name] for name in _CACHED_WITH}
        if team.leads:
            self._estimate_size(recipe.cache_folder)
            if recipe.cache:  # A cache that does not fit must not leave a run behind that insists on these settings.
                Cache(recipe.cache, origin)
            settings = origin | {name: asked[name] for name in _RESUMED_WITH} | {"number of ranks": team.size}
            claim_folder(recipe.work / "run.json", "sooner_training_run", FORMAT, settings)
            Cache(recipe.cache_folder, origin)
        team.agree()
        cache = Cache(recipe.cache_folder, origin)
        listing = recipe.work / "shards.txt"
        is_whole = listing.exists() and all((cache.folder / name).exists() for name in listing.read_text().split())
        if not team.agree(is_whole and bool(cache.shards(HELD_OUT))):
            self._harvest(team, cache)
            team.agree()
            if team.leads:  # A resumed run trains on the same shards, even if the cache has grown.
                write_atomically(listing, "\n".join(one.name for one in cache.shards(TRAINING)).encode())
        team.agree()
        return cache

    def train(self, team: Team, cache: Cache) -> History:
        recipe, held_out = self._recipe, cache.shards(HELD_OUT)
        shards = [cache.folder / name for name in (recipe.work / "shards.txt").read_text().split()]
        census = blueprint.take_census(read_texts(shards), self._config.vocab_size, recipe.data)
        if not any(map(list_entries, held_out)):
            raise FileError(f"every held-out answer to {recipe.data} ends at once, so none can be judged; add prompts")
        settings = self._settings or blueprint.new_settings(recipe, self._method, self._config, census)
        if self._init is None and team.leads:
            tensors, ids = blueprint.new_tensors(self._method, settings, self._target, census, recipe.seed)
            self._exporter(settings, ids).write(recipe.work / "start", tensors, torch.float32)
        team.agree()
        layout = self._init or open_layout(ModelChoice(recipe.work / "start"), self._source, self._stack, False)
        if threads := self._engine.get("threads"):
            torch.set_num_threads(threads)
        student = Student(layout, self._target, census.feature_scales, self.device)
        trainer = Trainer(student, recipe, team, shards, held_out)
        history, exporter = trainer.history, self._exporter(settings, student.target_ids)
        self._started -= history.seconds
        coverage = float(census.token_counts[student.target_ids.cpu()].sum() / census.token_counts.sum())
        self._display.note(
            f"{KINDS[self._method]}: {sum(one.numel() for one in student.parameters.values()) / 1e6:.1f}M parameters; "
            f"{len(student.target_ids):,} tokens cover {coverage:.1%} of the answers"
            + f"; resuming at step {history.step:,}"
            * (history.step > 0)
        )

        def show() -> None:
            loss, accepted = history.losses[-1], history.acceptance[max(history.acceptance)]
            self._display.progress(
                f"Training: loss {loss:.2f}, held out {accepted:.2f} tokens/step", history.step, history.steps
            )

        def keep() -> None:
            exporter.write(recipe.out, student.tensors(), torch.bfloat16)

        trainer.run(self._elapsed, TRAINING_UNTIL * self._budget, keep, show)
        return history

    def conclude(self, history: History) -> report.Measurement:
        recipe, prompts = self._recipe, [example.prompt for example in self._corpus.held_out[:MEASURED_PROMPTS]]
        if plotting.can_plot():
            report.plot_curves(history, recipe.out / "curves.svg")
        else:
            self._display.note(f"The curves are not drawn without matplotlib; {plotting.INSTALL_HINT}")
        self._display.progress("Measuring", 0, 1)
        count = len(prompts) if self._budget > 600 else max(int(len(prompts) * self._budget / 600), 1)
        options = {**self._engine, "max_batch": 1, "progress": False}
        measurement = report.measure(recipe, options, prompts[:count], min(recipe.max_tokens, MEASURED_TOKENS))
        report.write_card(recipe, self._method, self._source.name, history, measurement)
        return measurement

    def _elapsed(self) -> float:
        return time.perf_counter() - self._started

    def _estimate_size(self, folder: Path) -> None:
        size = self._corpus.most_tokens * bytes_per_token(len(self._layers), self._config.hidden_size)
        room = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
        room += sum(path.stat().st_size for path in folder.glob("*.safetensors"))
        self._display.note(f"{self._corpus.count:,} texts; their cache takes up to {size / GB:.2g} GB in {folder}")
        if size > room and not self._recipe.minutes:
            raise FileError(
                f"the cache may take {size / GB:.3g} GB, and {room / GB:.3g} GB is free; "
                "use --cache on a larger disk, fewer --samples, a lower --max-tokens, or --minutes"
            )

    def _harvest(self, team: Team, cache: Cache) -> None:
        recipe, corpus, recorder = self._recipe, self._corpus, Recorder(self._layers)
        options = Options(**self._engine, draft=[recorder], draft_tokens=1, max_model_len=self._max_length)
        assembly = assemble(recipe.model, options)
        harvest, done = Harvest(assembly.engine, recorder, cache, team.rank, team.size), 0
        started, asked = time.perf_counter(), 0

        def advance(texts: int) -> None:
            nonlocal done
            done += texts
            share = max(done / corpus.count, self._elapsed() / (ANSWERS_UNTIL * self._budget))
            self._display.progress(f"Answering: {done:,} texts", min(round(100 * share), 100), 100)

        def has_time(owed_tokens: int) -> bool:
            nonlocal asked
            asked += 1
            pace = (time.perf_counter() - started) / max(recorder.tokens, 1)
            has_room = shutil.disk_usage(cache.folder).free > 2 * GB or not recipe.minutes
            return asked == 1 or (has_room and self._elapsed() + owed_tokens * pace < ANSWERS_UNTIL * self._budget)

        harvest.fill(HELD_OUT, corpus.held_out, (0, recipe.max_tokens, recipe.seed), lambda owed: True, advance)
        harvest.fill(
            TRAINING, corpus.training(), (recipe.temperature, recipe.max_tokens, recipe.seed), has_time, advance
        )
        assembly.close()

    def _exporter(self, settings: Mapping[str, Any], target_ids: torch.Tensor) -> Exporter:
        is_eagle = self._method == "eagle3"
        depth = self._recipe.unroll if is_eagle else settings["block_size"] - (not settings["sample_from_anchor"])
        return Exporter(self._method, settings, self._layers, target_ids, self._config, self._folder, depth)
