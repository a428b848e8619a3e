"""Reads the `verifier` option, and fits the drafters to it."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from sooner.drafters.base import Drafter
from sooner.drafters.neural.draft_model import DraftModel
from sooner.drafters.neural.recurrent_draft_model import RecurrentDraftModel
from sooner.errors import ModelError, OptionError, suggest
from sooner.models.base import Model
from sooner.models.learned.assistant_network import AssistantNetwork
from sooner.models.learned.mtp_network import MtpNetwork
from sooner.models.learned.network import Network
from sooner.speculation.draft_choices import MTP, ModelChoice
from sooner.speculation.learned_setup import make_drafter
from sooner.speculation.plugins import construct, construct_from_file, split_settings
from sooner.speculation.speculator import Speculator
from sooner.verifiers import BlockVerifier, MatchVerifier, RejectionVerifier, SyntheticVerifier, Verifier

VERIFIERS: dict[str, Callable[..., Verifier]] = {
    "match": MatchVerifier,
    "rejection": RejectionVerifier,
    "block": BlockVerifier,
    "synthetic": SyntheticVerifier,
}
UNPLANNED_DRAFT_TOKENS = 4


def read_verifier_option(option: Any) -> Verifier:
    if isinstance(option, Verifier):
        return option
    if not isinstance(option, str):
        raise OptionError(f"verifier cannot be {option!r}; give a name, file.py:Class or an instance of a Verifier")
    name, settings = split_settings("verifier", option)
    if name in VERIFIERS:
        return construct(name, VERIFIERS[name], settings)
    verifier: Verifier | None = construct_from_file("verifier", name, settings, Verifier)
    if verifier is None:
        raise OptionError(f"verifier cannot be {option!r}; {suggest(name, VERIFIERS)}")
    return verifier


def check_shape(choice: ModelChoice, verifier: Verifier) -> None:
    if choice.tree and choice.samples(verifier.takes_samples) and not verifier.takes_sampled_trees:
        raise OptionError(
            "this verifier is exact only on a chain of samples; drop tree=true, or use verifier=rejection"
        )


def make_model_drafter(
    model: Model | Network | MtpNetwork | AssistantNetwork, choice: ModelChoice, verifier: Verifier
) -> Drafter:
    samples = choice.samples(verifier.takes_samples)
    branches = verifier.takes_sampled_trees if choice.tree is None else choice.tree
    if isinstance(model, MtpNetwork):
        return make_drafter(model, MTP, branches=branches, samples=samples)
    is_loaded = not isinstance(choice.model, str | os.PathLike)
    given = (choice.model.name_or_path or type(choice.model).__name__) if is_loaded else choice.model
    name = Path(given).name if os.path.isfile(given) else Path(given).resolve().name  # A cache's links lead to hashes.
    if not isinstance(model, Model):
        return make_drafter(model, name, branches=branches, samples=samples)
    if not model.can_roll_back:
        raise ModelError(f"{name} cannot take back a wrong guess, so it cannot draft; use another draft model, or none")
    return (RecurrentDraftModel if model.state_bytes else DraftModel)(model, name, branches=branches, samples=samples)


def make_speculator(
    model: Model,
    drafters: Sequence[Drafter],
    verifier: Verifier,
    draft_tokens: int | None,
    max_draft_tokens: int | None = None,
) -> Speculator:
    """Where the text depends on the drafts, they must not depend on timing: the planner is off."""
    if draft_tokens is None and not verifier.keeps_text:
        draft_tokens = len(verifier.rates) if isinstance(verifier, SyntheticVerifier) else UNPLANNED_DRAFT_TOKENS
    return Speculator(
        drafters,
        model.vocab_size,
        draft_tokens=draft_tokens,
        max_draft_tokens=max_draft_tokens,
        verbatim=verifier.takes_samples and any(drafter.samples for drafter in drafters),
        branches_below=model.branches_below,
        row_buckets=model.row_buckets,
        expert_share=model.expert_share,
    )
