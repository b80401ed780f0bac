"""The labelled allocations of a run, with missing lifetimes and older memory reconstructed."""

from memprof.ledger.building import build
from memprof.ledger.model import Ledger, Rows, alive_at, level_at

__all__ = ["Ledger", "Rows", "alive_at", "build", "level_at"]
