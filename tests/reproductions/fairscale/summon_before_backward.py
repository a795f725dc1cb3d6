"""A summon, or a state dict, between a forward and its backward.

Shows on 2 ranks: backward after a summon failed: assert self.has_full_params
Shows on 2 ranks: backward after state_dict failed: assert self.has_full_params
"""

from _setup import nested, ones, reporting

model = nested()
loss = model(ones()).sum()
with model.summon_full_params():
    pass
with reporting("backward after a summon"):
    loss.backward()

model = nested()
loss = model(ones()).sum()
model.state_dict()
with reporting("backward after state_dict"):
    loss.backward()
