"""All operations of a forward pass."""

from sooner.backends.gpu.attention_ops import AttentionOps
from sooner.backends.gpu.product_ops import ProductOps
from sooner.backends.gpu.state_ops import StateOps


class Program(ProductOps, AttentionOps, StateOps):
    """`Ops` that note what to launch."""
