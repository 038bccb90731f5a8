"""Runs requests on loaded models. Importing this package does not import torch."""

from mag.engine.commands import Command
from mag.engine.engine import Engine, Handle
from mag.engine.errors import (
    EngineStoppedError,
    InvalidRequestError,
    ModelUnavailableError,
    PromptTooLongError,
    QueueFullError,
    UnknownModelError,
)
from mag.engine.options import EngineOptions
from mag.engine.request import (
    Event,
    Finished,
    Request,
    SamplingOptions,
    Scored,
    Started,
    Token,
    Usage,
)
from mag.engine.spec import ModelSpec
from mag.engine.status.snapshot import Snapshot

__all__ = [
    "Command",
    "Engine",
    "EngineOptions",
    "EngineStoppedError",
    "Event",
    "Finished",
    "Handle",
    "InvalidRequestError",
    "ModelSpec",
    "ModelUnavailableError",
    "PromptTooLongError",
    "QueueFullError",
    "Request",
    "SamplingOptions",
    "Scored",
    "Snapshot",
    "Started",
    "Token",
    "UnknownModelError",
    "Usage",
]
