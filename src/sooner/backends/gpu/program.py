"""All operations of a forward pass."""

from sooner.backends.gpu.attention_ops import AttentionOps
from sooner.backends.gpu.product_ops import ProductOps


class Program(ProductOps, AttentionOps):
    """`Ops` that note what to launch."""
