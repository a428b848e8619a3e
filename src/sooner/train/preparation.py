"""Claims a run's folders, and fills the cache with as many answers as time and disk allow."""

import shutil
from dataclasses import asdict
from pathlib import Path

from sooner.errors import FileError
from sooner.loading.assembly import assemble
from sooner.options import Options
from sooner.system.files import write_atomically
from sooner.train.cache import HELD_OUT, TRAINING, Cache, bytes_per_token
from sooner.train.folders import claim_folder
from sooner.train.harvest import SHARD_TEXTS, Harvest, Recorder
from sooner.train.history import Checkpoint, History
from sooner.train.plan import Plan
from sooner.train.recipe import Recipe
from sooner.train.team import Team
from sooner.weights.room import GB

FORMAT = 1
ANSWERS_UNTIL = 0.4
"""A share of the time budget."""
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
_LISTING = "shards.txt"
_CACHED_WITH = ("seed", "temperature", "max_tokens")


def fill_cache(plan: Plan, team: Team) -> Cache:
    recipe, corpus, asked = plan.recipe, plan.corpus, asdict(plan.recipe)
    asked["epochs"] = recipe.most_epochs
    origin = {
        "model": plan.target.checkpoint.fingerprint(),
        "weight format": plan.source.weights,
        "data": corpus.fingerprint,
        "feature_layers": plan.feature_layers,
    }
    origin |= {name: asked[name] for name in _CACHED_WITH}
    if team.leads:
        _estimate_size(plan, recipe.cache_folder)
        if recipe.cache:  # A cache that does not fit must not leave a run behind that insists on these settings.
            Cache(recipe.cache, origin)
        settings = origin | {name: asked[name] for name in _RESUMED_WITH} | {"number of ranks": team.size}
        claim_folder(recipe.work / "run.json", "sooner_training_run", FORMAT, settings, "--out")
        Cache(recipe.cache_folder, origin)
    team.agree()
    cache = Cache(recipe.cache_folder, origin)
    _complete(plan, team, cache)
    return cache


def listed_shards(recipe: Recipe) -> list[Path]:
    """A resumed run trains on the same ones, even if a shared cache has grown."""
    listing = recipe.work / _LISTING
    return [recipe.cache_folder / name for name in listing.read_text().split()] if listing.exists() else []


def count_answers(plan: Plan) -> int:
    return min(len(listed_shards(plan.recipe)) * SHARD_TEXTS, plan.corpus.training_count)


def is_disk_full(folder: Path) -> bool:
    return shutil.disk_usage(folder).free <= 2 * GB


def _complete(plan: Plan, team: Team, cache: Cache) -> None:
    """A run that ended short of answers gets more if there is now time, and then trains anew on them all."""
    recipe, listed, checkpoint = plan.recipe, listed_shards(plan.recipe), Checkpoint(plan.recipe.work)
    history = checkpoint.read_history()
    plan.started -= history.seconds
    is_whole = team.agree(bool(listed and cache.shards(HELD_OUT)) and all(path.exists() for path in listed))
    has_ended_short = history.seconds > 0 and history.step == history.steps
    has_ended_short &= count_answers(plan) < plan.corpus.training_count
    if is_whole and not team.agree(has_ended_short and plan.elapsed() < ANSWERS_UNTIL * plan.budget):
        return
    _harvest(plan, team, cache, needs_one=not is_whole)
    team.agree()
    if team.leads and (shards := cache.shards(TRAINING)) != listed:
        if is_whole:  # The drafter's vocabulary and scales come from the answers.
            plan.display.note("There are more answers now, so training begins anew. Only a better drafter is written.")
            checkpoint.save(History(seconds=plan.elapsed(), kept_score=history.kept_score), {})
        write_atomically(recipe.work / _LISTING, "\n".join(one.name for one in shards).encode())
    team.agree()


def _estimate_size(plan: Plan, folder: Path) -> None:
    size = plan.corpus.most_tokens * bytes_per_token(len(plan.feature_layers), plan.config.hidden_size)
    room = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
    room += sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    plan.display.note(f"{plan.corpus.count:,} texts; their cache takes up to {size / GB:.2g} GB in {folder}")
    if size > room and not plan.recipe.minutes:
        raise FileError(
            f"the cache may take {size / GB:.3g} GB, and {room / GB:.3g} GB is free; "
            "use --cache on a larger disk, fewer --samples, a lower --max-tokens, or --minutes"
        )


def _harvest(plan: Plan, team: Team, cache: Cache, *, needs_one: bool) -> None:
    recipe, corpus, recorder = plan.recipe, plan.corpus, Recorder(plan.feature_layers)
    options = Options(**plan.engine, draft=[recorder], draft_tokens=1, max_model_len=plan.max_length)
    assembly = assemble(recipe.model, options)
    harvest, done = Harvest(assembly.engine, recorder, cache, team.rank, team.size), 0
    started, asked = plan.elapsed(), 0

    def advance(texts: int) -> None:
        nonlocal done
        done += texts
        share = max(done / corpus.count, plan.elapsed() / (ANSWERS_UNTIL * plan.budget))
        plan.display.progress(f"Answering: {done:,} texts", min(round(100 * share), 100), 100)

    def has_time(owed_tokens: int) -> bool:
        nonlocal asked
        asked += 1
        pace = (plan.elapsed() - started) / max(recorder.tokens, 1)
        has_room = not (recipe.minutes and is_disk_full(cache.folder))
        is_in_time = plan.elapsed() + owed_tokens * pace < ANSWERS_UNTIL * plan.budget
        return (needs_one and asked == 1) or (has_room and is_in_time)

    harvest.fill(HELD_OUT, corpus.held_out, (0, recipe.max_tokens, recipe.seed), lambda owed: True, advance)
    harvest.fill(TRAINING, corpus.training(), (recipe.temperature, recipe.max_tokens, recipe.seed), has_time, advance)
    assembly.close()
