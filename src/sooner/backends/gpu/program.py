"""All operations of a forward pass."""

from sooner.backends.gpu.attention_ops import AttentionOps
from sooner.backends.gpu.expert_ops import ExpertOps
from sooner.backends.gpu.state_ops import StateOps


class Program(ExpertOps, AttentionOps, StateOps):
    """`Ops` that note what to launch."""
