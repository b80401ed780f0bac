"""The labelled allocations of a run, with missing lifetimes and older memory reconstructed."""

from memprof.ledger.building import build
from memprof.ledger.model import Ledger, Rows, level_at

__all__ = ["Ledger", "Rows", "build", "level_at"]
