"""Device code that both chips share. `WarpWorker` also lets an author's own kernel run a scheduler."""

from .scheduling.worker import WarpWorker

__all__ = ["WarpWorker"]
