"""A short run on a library whose name and errors try to become markup."""

from support import SUITE, run_pytest, write

HOSTILE = "</pre><img src=x onerror=\"document.title='owned'\"> | [a](b) &amp;"
ADAPTER = f"""
    import torch.distributed as dist
    import tinyfsdp.adapter

    class Loud(tinyfsdp.adapter.TinySharded):
        def clip_grad_norm(self, *args):
            if dist.get_rank() == 1:
                raise RuntimeError({HOSTILE!r})
            return super().clip_grad_norm(*args)

    class Hostile(tinyfsdp.adapter.TinyAdapter):
        name = {HOSTILE!r}

        def shims(self, device_type):
            return [{HOSTILE!r}]

        def shard(self, recipe):
            return Loud(recipe)
"""
CLAUSES = "clip.below_limit,memory.below_ddp,comm.full,comm.grad_op,train.hidden_value"


def run_hostile(directory, *args, env=None):
    """Leaves `page.html`."""
    write(directory, hostile=ADAPTER)
    options = ["--fsdp-impl=hostile.py:Hostile", "--fsdp-html=page.html", "--fsdp-device=sim"]
    return run_pytest(directory, *SUITE, *options, f"--fsdp-clause={CLAUSES}", *args, env=env)
