"""Exactness checks for your own drafter or verifier. They run the real engine on a toy model, in seconds."""

from sooner.testing.exactness import check_drafter, check_verifier

__all__ = ["check_drafter", "check_verifier"]
