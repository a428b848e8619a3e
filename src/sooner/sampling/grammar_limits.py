"""What one grammar may cost its helper process."""

from sooner.system import limits

SECONDS = 5
"""To compile, and for each token."""
MEMORY_BYTES = 160 * 2**20
ANSWER_BYTES = 2**20
"""More for each answer under way."""
TOO_COSTLY = (
    f"the schema or grammar is too deep or too costly (the limits are {SECONDS} s to compile or for a token, "
    f"{MEMORY_BYTES >> 20} MiB, and a stack of {limits.STACK_BYTES >> 20} MiB); simplify it"
)
