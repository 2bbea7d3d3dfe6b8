"""Counts compiles."""

import logging


class Compiles(logging.Handler):
    """Counts the kernels that are compiled inside it."""

    count = 0

    def __enter__(self):
        self._log = logging.getLogger("cute_kernels")
        self._level = self._log.level
        self._log.setLevel(logging.INFO)
        self._log.addHandler(self)
        return self

    def __exit__(self, *error):
        self._log.removeHandler(self)
        self._log.setLevel(self._level)

    def emit(self, record):
        self.count += record.getMessage().startswith("compiled")
