"""Reads the `draft` option: names, settings after a colon, files and objects."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from sooner.checks import check_choice, check_integer, check_number, check_switch
from sooner.drafters.base import Drafter
from sooner.drafters.ngram import NgramDrafter
from sooner.drafters.prediction import PredictionDrafter
from sooner.drafters.recycle import RecycleDrafter
from sooner.drafters.suffix import SuffixDrafter
from sooner.errors import OptionError, suggest
from sooner.finding import gguf_names, ollama
from sooner.options import WEIGHTS
from sooner.speculation.plugins import check_settings, construct, construct_from_file, split_settings

WEIGHTLESS: dict[str, Callable[..., Drafter]] = {
    "ngram": NgramDrafter,
    "suffix": SuffixDrafter,
    "recycle": RecycleDrafter,
    "prediction": PredictionDrafter,
}
MTP = "mtp"
AUTO = ("prediction", "suffix", "recycle")
SEARCH_VARIABLE = "SOONER_DRAFT_SEARCH"


@dataclass(frozen=True)
class ModelChoice:
    """A draft model that is still to be loaded. None leaves a setting to the engine."""

    model: Any
    weights: str | None = None
    sample: bool | None = None
    tree: bool | None = None
    layers: Sequence[int] | None = None
    """For a learned drafter, the target's `hidden_states` that it reads."""
    rope_theta: float | None = None

    def samples(self, by_default: bool) -> bool:
        return by_default if self.sample is None else self.sample


@dataclass(frozen=True)
class Search:
    """For a drafter among the models on this machine. As a value of `draft`, it is `auto`."""

    only: str | None = None
    """The one to consider, by its name in `sooner list`."""


@dataclass
class DraftChoices:
    drafters: list[Drafter] = field(default_factory=list)
    models: list[ModelChoice] = field(default_factory=list)
    mtp: ModelChoice | None = None
    """The target's own head. Its model is None if `auto` asks for it, and the target need not have one."""
    corpora: list[tuple[SuffixDrafter, str]] = field(default_factory=list)
    """Files to preload."""
    search: Search | None = None


def read_draft_option(option: Any, *, takes_samples: bool = False) -> DraftChoices:
    """A draft model or `mtp` is added to `auto`; naming anything else replaces it, unless `auto` is named too.

    `auto` searches for a drafter with weights unless one is named.
    If the verifier `takes_samples`, a drafter that samples runs alone.
    """
    given = option if isinstance(option, list | tuple) else ["none" if option is None else option]
    choices = DraftChoices()
    keywords: set[str] = set()
    search = Search() if _searches_by_default() else None
    for choice in given:
        if isinstance(choice, Drafter):
            choices.drafters.append(choice)
        elif isinstance(choice, os.PathLike | torch.nn.Module | ModelChoice):
            choices.models.append(choice if isinstance(choice, ModelChoice) else ModelChoice(choice))
        elif isinstance(choice, Search):
            keywords.add("auto")
            search = choice
        elif not isinstance(choice, str):
            raise OptionError(f"draft cannot be {choice!r}; give a name, a folder, a model or an instance of a Drafter")
        elif choice in ("auto", "none"):
            keywords.add(choice)
        elif (split := split_settings("draft", choice))[0] == "auto":
            keywords.add("auto")
            check_settings("auto", split[1], ["search"])
            check_switch("auto's search", split[1]["search"])
            search = Search() if split[1]["search"] else None
        else:
            _add_named(choices, choice)
    samples = [drafter.samples for drafter in choices.drafters] + [model.samples(True) for model in choices.models]
    samples += [choices.mtp.samples(True)] if choices.mtp else []
    runs_alone = takes_samples and any(samples)
    if runs_alone and (len(samples) > 1 or "auto" in keywords):
        raise OptionError(
            "sampled guesses cannot be merged with other drafters' without biasing the text; "
            "name one drafter, give the draft model the setting sample=false, or use verifier=match"
        )
    if "auto" in keywords or not (keywords or choices.drafters or runs_alone):
        named = {drafter.name for drafter in choices.drafters}
        choices.drafters += [WEIGHTLESS[name]() for name in AUTO if name not in named]
        choices.search = None if choices.models else search
        choices.mtp = choices.mtp or ModelChoice(None, sample=False, tree=True)
    return choices


def _searches_by_default() -> bool:
    value = os.environ.get(SEARCH_VARIABLE) or "1"
    check_choice(SEARCH_VARIABLE, value, ("0", "1"))
    return value == "1"


def _add_named(choices: DraftChoices, text: str) -> None:
    name, settings = split_settings("draft", text)
    if name == "suffix":
        corpus = settings.pop("corpus", None)
        choices.drafters.append(suffix := construct(name, SuffixDrafter, settings, ["corpus"]))
        choices.corpora += [] if corpus is None else [(suffix, str(corpus))]
    elif name in WEIGHTLESS:
        choices.drafters.append(construct(name, WEIGHTLESS[name], settings))
    elif (drafter := construct_from_file("draft", name, settings, Drafter)) is not None:
        choices.drafters.append(drafter)
    elif (known := name.rpartition(":")[0]) in ("auto", MTP, *WEIGHTLESS):
        raise OptionError(f"draft {text!r} has a setting without a value; write {known}:name=value")
    elif "," in name and "=" in name and not os.path.exists(name):
        raise OptionError(f"draft {text!r} has settings after a comma; write {text.replace(',', ':', 1)}")
    elif model := name if name == MTP else _model_named(name):
        check_settings(
            "a draft model", settings, ["weights", "sample", "tree", *["layers", "rope_theta"] * (name != MTP)]
        )
        check_choice("a draft model's weights", settings.get("weights", "auto"), WEIGHTS)
        for switch in ("sample", "tree"):
            check_switch(f"a draft model's {switch}", settings.get(switch, True))
        if "layers" in settings:
            listed = settings["layers"] if isinstance(settings["layers"], list) else [settings["layers"]]
            settings["layers"] = [check_integer("each of a drafter's layers", layer, 0) for layer in listed]
        check_number("a drafter's rope_theta", settings.get("rope_theta", 10_000), 1, above=True)
        if name == MTP:
            choices.mtp = ModelChoice(name, **settings)
        else:
            choices.models.append(ModelChoice(model, **settings))
    else:
        remedy = suggest(name, ["auto", "none", MTP, *WEIGHTLESS])
        raise OptionError(f"draft {name!r} is no drafter, folder or Hub name (owner/model); {remedy}")


def _model_named(name: str) -> str | None:
    """A bare word is more likely a mistyped drafter than a model on the Hub."""
    if "/" in name or ":" in name or gguf_names.is_gguf(name) or os.path.exists(name):
        return name
    manifest = ollama.find(name)
    return manifest.name if manifest else None
