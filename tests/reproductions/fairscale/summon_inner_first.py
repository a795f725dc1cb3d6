"""An inner unit is summoned before the root's first forward.

Shows on 2 ranks: gathered after forward: False without the summon, True with it
"""

from _setup import nested, ones


def stays_gathered(summon):
    model = nested()
    inner = model[1]
    if summon:
        with inner.summon_full_params():
            pass
    model(ones())
    return inner.has_full_params


without, after = stays_gathered(False), stays_gathered(True)
print(f"gathered after forward: {without} without the summon, {after} with it")
