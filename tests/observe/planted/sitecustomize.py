"""Makes the worker that has this on its path faulty, while the file `$PLANTED` names a fault."""

import os
import time
from pathlib import Path

import numpy as np

from byways.platforms.xla.running import XlaLoaded

_launch, _switch = XlaLoaded.launch, Path(os.environ["PLANTED"])


def launch(self, *arguments):
    fault = _switch.read_text()
    if fault:
        _switch.with_suffix(".fired").write_text(fault)
    if fault == "slow":
        time.sleep(0.3)
    while _switch.read_text() == "stuck":
        time.sleep(0.1)
    results, *rest = _launch(self, *arguments)
    if fault == "wrong":  # One bit of the last device's result.
        port = self.results[0]
        shards = [np.array(port.view(results[0], n)) for n in range(2)]
        shards[1].view(np.uint8).flat[0] ^= 1
        results = [port.place(shards), *results[1:]]
    return results, *rest


XlaLoaded.launch = launch
