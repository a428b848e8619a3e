"""Tells learned drafters from draft models, and builds them."""

import logging
from contextlib import ExitStack

import torch

from sooner.backends.base import Backend
from sooner.drafters.neural.assistant_drafter import AssistantDrafter
from sooner.drafters.neural.block_drafter import BlockDrafter
from sooner.drafters.neural.eagle_drafter import EagleDrafter
from sooner.drafters.neural.neural_drafter import NeuralDrafter
from sooner.errors import ModelError, OptionError
from sooner.finding.lookup import find_model
from sooner.models.assistant import AssistantLayout, is_assistant
from sooner.models.decoder import Decoder
from sooner.models.layout import DecoderLayout
from sooner.models.learned.assistant_network import AssistantNetwork
from sooner.models.learned.block_network import BlockNetwork
from sooner.models.learned.checkpoints import is_learned_drafter, open_checkpoint
from sooner.models.learned.config import LearnedConfig
from sooner.models.learned.eagle_network import EagleNetwork
from sooner.models.learned.layout import LearnedLayout
from sooner.models.learned.mtp_network import MtpLayout, MtpNetwork, has_mtp
from sooner.models.learned.network import Network
from sooner.models.sources import Source
from sooner.speculation.draft_choices import ModelChoice

logger = logging.getLogger("sooner")


def is_learned(choice: ModelChoice, progress: bool) -> bool:
    is_loaded = isinstance(choice.model, torch.nn.Module)
    if not is_loaded and is_learned_drafter(find_model(choice.model, weights=False, progress=progress)):
        return True
    _refuse_settings(choice)
    return False


def _refuse_settings(choice: ModelChoice) -> None:
    if choice.layers is not None or choice.rope_theta is not None:
        raise OptionError(f"layers and rope_theta are for EAGLE-3, DFlash and DSpark, not {choice.model}; drop them")


def open_layout(
    choice: ModelChoice, target: Source, stack: ExitStack, progress: bool
) -> LearnedLayout | AssistantLayout:
    """Checks a drafter against the target, without reading its weights."""
    if target.architecture is None:
        raise ModelError(
            f"{choice.model} needs the native decoder's features, and that does not run {target.name}; drop it"
        )
    checkpoint = stack.enter_context(open_checkpoint(find_model(choice.model, pickled=True, progress=progress)))
    if is_assistant(checkpoint.folder):
        _refuse_settings(choice)
        return AssistantLayout(checkpoint, target.architecture, choice.weights or "int8")
    config = LearnedConfig.read(checkpoint, target.architecture.config, choice.layers, choice.rope_theta)
    layout = LearnedLayout(config, checkpoint, target.architecture.config, choice.weights or "int8")
    if config.assumptions:
        logger.warning(
            "the files of drafter %s leave doubt, so Sooner assumes %s; `sooner check` tries the alternatives",
            layout.name,
            ", ".join(config.assumptions),
        )
    return layout


def open_mtp(choice: ModelChoice | None, target: DecoderLayout | None, name: str) -> MtpLayout | None:
    if choice and target and has_mtp(target):
        try:
            return MtpLayout(target, choice.weights or "int8")
        except ModelError as error:
            if choice.model:
                raise
            # Merges and pruned models carry heads that no longer fit. The model itself is sound.
            logger.warning("%s runs without its MTP head: %s", name, str(error).partition(";")[0])
    if choice and choice.model:
        raise ModelError(f"{name} holds no MTP head that the native decoder runs; drop draft=mtp")
    return None


def load_network(
    layout: LearnedLayout | AssistantLayout, target: Decoder, target_layout: DecoderLayout, backend: Backend
) -> Network | AssistantNetwork:
    if isinstance(layout, AssistantLayout):
        return AssistantNetwork(layout, target)
    return (EagleNetwork if layout.config.kind == "EAGLE-3" else BlockNetwork)(layout, target, target_layout, backend)


def make_drafter(
    network: Network | MtpNetwork | AssistantNetwork, name: str, *, branches: bool, samples: bool
) -> NeuralDrafter:
    if isinstance(network, EagleNetwork | MtpNetwork):
        return EagleDrafter(network, name, branches=branches, samples=samples)
    if isinstance(network, AssistantNetwork):
        return AssistantDrafter(network, name, branches=branches, samples=samples)
    assert isinstance(network, BlockNetwork)
    return BlockDrafter(network, name, branches=branches, samples=samples)
