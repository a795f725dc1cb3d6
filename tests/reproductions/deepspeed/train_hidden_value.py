"""A loss on a value that a module keeps, and not on its output.

Shows on 2 ranks: must match the size of tensor b (0)
"""

from _setup import Gain, engine_for, ones


class Keeps(Gain):
    def forward(self, x):
        self.hidden = x * self.w
        return x + self.w


model = Keeps()
engine = engine_for(model)
engine(ones(requires_grad=True))
try:
    engine.backward(model.hidden.sum())
except RuntimeError as error:
    print(error)
