"""Points coding agents at mag, for one launch or for good."""

from mag.agents.catalog import AGENTS, find
from mag.agents.description import Agent, Target

__all__ = ["AGENTS", "Agent", "Target", "find"]
