"""A device-side assert ends a process's use of its GPU, so a test of one runs in a process of its own."""

import os
import re
import subprocess
import sys
from pathlib import Path

import torch

from .chip import Chip


def assert_fails_on_the_gpu(script, arguments, message):
    """The script makes its call through `call_on_the_gpu`."""
    path = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    environment = os.environ | {"PYTHONPATH": path}
    done = subprocess.run(
        [sys.executable, script, *arguments], capture_output=True, text=True, env=environment
    )
    assert (done.stdout, done.returncode != 0) == ("returned\n", True), done.stderr
    assert len(re.findall(f"device-side assert on cuda:0: .*{message}", done.stderr)) == 1, done.stderr


def call_on_the_gpu(call):
    card = torch.cuda.get_device_properties()
    call(Chip("cuda", f"sm_{card.major}{card.minor}a", card.multi_processor_count))
    print("returned")
    torch.cuda.synchronize()
    print("went on")
