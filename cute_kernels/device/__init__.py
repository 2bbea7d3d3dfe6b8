"""Device code that both chips share. The names here let an author's own kernel run a scheduler."""

from .pipeline import publish_barriers
from .scheduling.worker import Mailbox, WarpWorker

__all__ = ["Mailbox", "WarpWorker", "publish_barriers"]
