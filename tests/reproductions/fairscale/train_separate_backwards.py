"""Two forwards, and then a backward for each.

Shows on 2 ranks: the second backward failed: assert self.has_full_params
"""

from _setup import nested, ones, reporting

model = nested()
first, second = model(ones()).sum(), model(ones()).sum()
first.backward()
with reporting("the second backward"):
    second.backward()
