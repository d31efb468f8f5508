"""Plays a saved conversation through the real runtime, against a simulated provider.

    recording ─▶ engine ─▶ runtime ─request─▶ prompt ─▶ cache (the bill), names (blind calls) ─▶ report
                   └─────▶ baseline (the same counts and prices)

The simulation judges the requests themselves, and takes no token or cache figure from the runtime.
"""

from .engine import POLICIES, Step, replay
from .recording import BadRecording, Recording, from_json, load
from .report import Report

__all__ = ["POLICIES", "BadRecording", "Recording", "Report", "Step", "from_json", "load", "replay"]
