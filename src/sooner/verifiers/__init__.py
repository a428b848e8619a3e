"""Verifiers turn a tree of guesses and the model's logits into tokens."""

from sooner.sampling.noise import Stream
from sooner.verifiers.base import Claim, Verdict, Verifier
from sooner.verifiers.block import BlockVerifier
from sooner.verifiers.match import MatchVerifier
from sooner.verifiers.rejection import RejectionVerifier
from sooner.verifiers.synthetic import SyntheticVerifier

__all__ = [
    "BlockVerifier",
    "Claim",
    "MatchVerifier",
    "RejectionVerifier",
    "Stream",
    "SyntheticVerifier",
    "Verdict",
    "Verifier",
]
