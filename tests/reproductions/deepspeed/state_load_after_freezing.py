"""A checkpoint is saved, a weight is frozen, and the checkpoint is loaded.

Shows on 2 ranks: loading raised KeyError: '0.w'
"""

import torch
from _ranks import STORE
from _setup import Gain, engine_for

folder = f"{STORE}.checkpoint"
model = torch.nn.Sequential(Gain(), Gain())
engine = engine_for(model)
engine.save_checkpoint(folder)
model[0].requires_grad_(False)
try:
    engine.load_checkpoint(folder)
except KeyError as error:
    print(f"loading raised KeyError: {error}")
