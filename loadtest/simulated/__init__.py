"""A simulated inference engine: real HTTP, a real prefix cache and the real pool, but no model."""

from loadtest.simulated.engine import Counters, Profile
from loadtest.simulated.node import SimulatedNode

__all__ = ["Counters", "Profile", "SimulatedNode"]
