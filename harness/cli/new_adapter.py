"""`fsdp-conformance new-adapter`: the file that a vendor starts from."""

from __future__ import annotations

import argparse
import re
import shlex
from pathlib import Path

_TEMPLATE = '''\
"""An adapter for the FSDP conformance suite. It translates, and never repairs or emulates."""

from fsdp_conformance.harness import Adapter, ShardedModule


class {title}Sharded(ShardedModule):
    """`ShardedModule` runs the usual loop on `self.module`, and builds `self.optimizer`.

    For an engine that steps by itself, derive from `Sharded` instead.
    """

    def full_state(self):
        """On every rank: CPU copies of the plain model's state dict, under its own names."""
        raise NotImplementedError("write full_state(): gather the parameters, and add the buffers")

    def full_grads(self):
        """On every rank: CPU copies of the whole gradients, without those that are None."""
        raise NotImplementedError("write full_grads(): gather the gradients")


class {title}Adapter(Adapter):
    name = "{name}"
    version = "0"  # The library's. Known deviations are matched against it.
    cuda_on_sim = False  # True, if the library calls torch.cuda and you have no GPUs.

    # Once the core clauses pass, declare all that the library can do, one at a time: see
    # fsdp_conformance.harness.Capability.
    capabilities = frozenset()

    def shard(self, recipe):
        def make_unit(module):
            """Shard `module` over `recipe.group`, and return what takes its place."""
            raise NotImplementedError("write make_unit(): call the library")

        model = recipe.model().to(recipe.device)
        for path in recipe.unit_paths():  # Inner units come first.
            model.set_submodule(path, make_unit(model.get_submodule(path)))
        return {title}Sharded(make_unit(model), recipe)
'''


def _name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_.-]*", text):
        raise argparse.ArgumentTypeError(
            f"a name starts with a letter, and has only letters, digits and `_.-`, unlike {text!r}"
        )
    return text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", type=_name, default="mylib", help="the library's name")
    parser.add_argument("-o", "--output", type=Path, help="a new file; by default NAME_adapter.py")


def write(options: argparse.Namespace) -> int:
    words = re.findall(r"[A-Za-z0-9]+", options.name)
    title = "".join(word[0].upper() + word[1:] for word in words)
    path = Path(options.output or f"{'_'.join(words).lower()}_adapter.py").expanduser()
    if path.suffix != ".py":
        raise OSError(f"{path} must end in .py, or --fsdp-impl will not load it")
    if path.exists():
        raise FileExistsError(f"{path} exists, and would be lost; name another file with -o")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(_TEMPLATE.format(name=options.name, title=title))
    option = shlex.quote(f"--fsdp-impl={path}:{title}Adapter")
    print(f"Wrote {path}. Fill in its three functions, then check it with:")
    print(f"  fsdp-conformance doctor {option}\n  fsdp-conformance run {option}")
    return 0
