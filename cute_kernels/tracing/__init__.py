"""When each SM loaded, multiplied, joined and stored each tile of a launch."""

from .perfetto import save_perfetto
from .recorder import Recorder
from .trace import PHASES, Interval, Trace, TracedWork

__all__ = ["PHASES", "Interval", "Recorder", "Trace", "TracedWork", "save_perfetto"]
