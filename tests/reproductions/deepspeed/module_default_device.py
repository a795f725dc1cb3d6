"""An engine with pinned offload, where torch's default device is the accelerator.

Shows on 2 ranks: under the usual default: DeepSpeedEngine
Shows on 2 ranks: under the accelerator: cannot pin
"""

import torch
from _ranks import attempt
from _setup import OFFLOAD, Gain, engine_for

PINNED = {part: {**settings, "pin_memory": True} for part, settings in OFFLOAD.items()}


def start(default):
    model = Gain()
    with torch.device(default):
        return type(engine_for(model, zero=PINNED)).__name__


attempt("under the usual default", lambda: start("cpu"))
attempt("under the accelerator", lambda: start("sim"))
