"""Gathering all parameters in the middle of a forward and of a backward.

Shows on 2 ranks: forward: the body ran, then Cannot free a ZeRO-3 parameter
Shows on 2 ranks: backward: the body ran, then Cannot free a ZeRO-3 parameter
"""

from _setup import Gain, deepspeed, engine_for, ones


def gather(when):
    try:
        with deepspeed.zero.GatheredParameters(model.parameters()):
            print(f"{when}: the body ran, then ", end="")
    except RuntimeError as error:
        print(error)


class Gathers(Gain):
    def forward(self, x):
        gather("forward")
        y = self.w * x
        y.register_hook(lambda grad: gather("backward"))
        return y + 1


model = Gathers()
engine = engine_for(model)
engine.backward(engine(ones()).sum())
