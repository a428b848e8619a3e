"""What a benchmark sets against the drafter that `auto` finds on this machine."""

from collections.abc import Collection
from contextlib import ExitStack
from itertools import islice

from sooner.loading.candidates import DrafterSearch
from sooner.loading.found_drafter import MOST_TRIED
from sooner.models.sources import Source
from sooner.options import Options
from sooner.speculation.draft_choices import read_draft_option

WITHOUT_SEARCH = "auto:search=false"


def find_rivals(target: Source, options: Options, named: Collection[str]) -> list[str]:
    """Values of `draft`: `auto` without a search, and then the other candidates that are not `named` already.

    There are none if `auto` finds nothing.
    """
    if not target.architecture or options.backend == "reference" or not read_draft_option("auto").search:
        return []
    with ExitStack() as stack:
        names = [one.stored.name for one in islice(DrafterSearch(target, options).open(stack), MOST_TRIED)]
    if not names:
        return []
    may_use_own_head = target.architecture.outline().network.mtp is not None
    return [WITHOUT_SEARCH, *(name for name in names[0 if may_use_own_head else 1 :] if name not in named)]
