"""The two classes that an adapter implements.

Abstract methods are required. Every other method belongs to a capability, and is called only if
the adapter declares it. An adapter translates; it never repairs or emulates.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from collections.abc import Set as AbstractSet
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Literal

from torch import Tensor, nn
from torch.distributed import ProcessGroup

from fsdp_conformance.harness.adapter.capabilities import Capability, Situation, Wording
from fsdp_conformance.harness.adapter.loop import Loop
from fsdp_conformance.harness.adapter.recipe import Precision, Recipe, SummonRequest, Wrapping
from fsdp_conformance.harness.adapter.settings import AdapterSettings
from fsdp_conformance.harness.signals import ErrorKind, NotRun, of_kind

ReductionHook = Callable[[Tensor, Tensor | None, ProcessGroup], None]
"""Takes flat local gradients, a shard and a group. It leaves this rank's equal part of the result
in the shard or, where nothing is sharded and that is None, the whole result in the gradients."""

Loss = Callable[[Tensor, Tensor], Tensor]
"""Takes a microbatch's output and targets."""

StateKind = Literal["full", "sharded"]


def _missing(owner: object, method: str, capability: Capability) -> NotImplementedError:
    return NotImplementedError(
        f"{type(owner).__name__} lacks {method}(), which the capability '{capability}' needs"
    )


class Sharded(ABC):
    """A sharded model with its optimizer, on one rank. All ranks make the same calls."""

    @abstractmethod
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the model."""

    @abstractmethod
    def backward(self, loss: Tensor) -> None:
        """Add the gradients of `loss`, reduced over the ranks, to those held."""

    @abstractmethod
    def step(self) -> None:
        """Take one optimizer step."""

    @abstractmethod
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forget the gradients."""

    @abstractmethod
    def train(self, mode: bool = True) -> None:
        """Switch between training and evaluation."""

    @abstractmethod
    def full_state(self) -> dict[str, Tensor]:
        """Collective: CPU copies of what the plain model's `state_dict` would hold.

        Every rank gets them, under the original names and in master precision.
        """

    @abstractmethod
    def full_grads(self) -> dict[str, Tensor]:
        """Collective: CPU copies of the whole gradients that the optimizer is about to use.

        Names and precision are as for `full_state`. A parameter without a gradient is left out.
        `GradsFromStep` offers this for libraries that do not expose gradients.
        """

    def close(self) -> None:  # noqa: B027 - most libraries have nothing to release
        """Release what garbage collection would not. Called once, after a case that passed.

        After a failure that all ranks lived through it is tried too. What goes wrong then changes
        no result, and only has the ranks replaced."""

    def summon(self, request: SummonRequest) -> AbstractContextManager[object]:
        """Collective: a context in which the model's own modules hold whole parameters."""
        raise _missing(self, "summon", Capability.SUMMON)

    def named_parameters(self, prefix: str = "", recurse: bool = True) -> list[tuple[str, Tensor]]:
        """What the library's root object answers, with the names left as it gives them."""
        raise _missing(self, "named_parameters", Capability.SUMMON_NAMES)

    def named_buffers(self, prefix: str = "", recurse: bool = True) -> list[tuple[str, Tensor]]:
        """What the library's root object answers, with the names left as it gives them."""
        raise _missing(self, "named_buffers", Capability.SUMMON_NAMES)

    def local_parameters(self, unit: str = "") -> list[Tensor]:
        """The tensors that this rank holds now for the parameters that a unit manages.

        They are the library's own, in order: shards at rest, whole in a summon. Nested units and
        ignored modules are left out. Raises `KeyError` if the path is no unit. Not collective.
        """
        raise _missing(self, "local_parameters", Capability.LOCAL_PARAMETERS)

    def root_module(self) -> nn.Module:
        """The module that users hold once it is sharded. Not collective."""
        raise _missing(self, "root_module", Capability.ROOT_MODULE)

    def call_method(self, path: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call one of `Recipe.methods`."""
        raise _missing(self, "call_method", Capability.FORWARD_METHODS)

    def unshard(self, unit: str, wait: bool) -> Callable[[], object]:
        """Collective: gather one unit for its forward, without those inside it.

        Unless told to `wait`, it only starts to. Returns what waits for the end."""
        raise _missing(self, "unshard", Capability.UNSHARD)

    def reshard(self, unit: str) -> None:
        """Free one unit, without those inside it."""
        raise _missing(self, "reshard", Capability.UNSHARD)

    def run_schedule(self, inputs: Tensor, targets: Tensor, loss: Loss) -> Sequence[Tensor]:
        """Collective, in place of `forward` and `backward`: cut a batch into microbatches, and add
        the gradients of their mean loss. Returns each one's loss where the last stage is."""
        raise _missing(self, "run_schedule", Capability.PIPELINE_PARALLEL)

    def split_context(self, *tensors: Tensor) -> AbstractContextManager[Sequence[Tensor]]:
        """A context for forward and backward, in which attention spans the ranks of a sequence.

        It gives this rank's positions of each tensor, whose second dimension is the sequence."""
        raise _missing(self, "split_context", Capability.CONTEXT_PARALLEL)

    def keep_gathered(self) -> AbstractContextManager[object]:
        """A context for all of a step's passes but the last. No unit is freed in it."""
        raise _missing(self, "keep_gathered", Capability.KEEP_GATHERED)

    def recover(self) -> None:
        """After a forward or a backward that raised on all ranks: forget that pass."""
        raise _missing(self, "recover", Capability.RECOVERY)

    def step_in_backward(self) -> None:
        """Before the first forward: have each backward step and forget its own gradients, with one
        optimizer from `Recipe.optimizer` for each parameter. `step` is then never called."""
        raise _missing(self, "step_in_backward", Capability.STEP_IN_BACKWARD)

    def set_trainable(self, unit: str, trainable: bool) -> None:
        """Set `requires_grad` on all parameters at or below a unit, as a user would."""
        raise _missing(self, "set_trainable", Capability.FREEZE_LATER)

    def rebuild_optimizer(self) -> None:
        """Build a new optimizer from the parameters that the library shows now."""
        raise _missing(self, "rebuild_optimizer", Capability.LATE_OPTIMIZER)

    def reduce_with(self, hook: ReductionHook) -> None:
        """Before the first forward: have `hook` reduce all gradients, division included."""
        raise _missing(self, "reduce_with", Capability.REDUCTION_HOOK)

    def no_sync(self) -> AbstractContextManager[object]:
        """A context for forward and backward. The next backward outside it reduces the sum."""
        raise _missing(self, "no_sync", Capability.NO_SYNC)

    def no_replica_sync(self) -> AbstractContextManager[object]:
        """Like `no_sync`, but gradients are still reduced within each replica."""
        raise _missing(self, "no_replica_sync", Capability.NO_REPLICA_SYNC)

    def clip_grad_norm(self, max_norm: float, norm_type: float) -> Tensor:
        """Collective: clip as torch's `clip_grad_norm_` does, and return the norm before."""
        raise _missing(self, "clip_grad_norm", Capability.CLIP)

    def loss_scale(self) -> float:
        """The factor that the next backward multiplies the loss by."""
        raise _missing(self, "loss_scale", Capability.LOSS_SCALING)

    def state_dict(self) -> dict[str, Any]:
        """Collective: the library's own full state dict, neither copied nor renamed."""
        raise _missing(self, "state_dict", Capability.STATE_DICT)

    def rank0_state_dict(self) -> dict[str, Any]:
        """Collective: that state on the CPU of the group's first rank, and none elsewhere.

        A library may give it to the world's rank 0 alone."""
        raise _missing(self, "rank0_state_dict", Capability.RANK0_STATE_DICT)

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Collective: strictly load a plain model's state, which every rank has."""
        raise _missing(self, "load_state_dict", Capability.LOAD_STATE_DICT)

    def trainable_state_dict(self) -> dict[str, Any]:
        """Collective: the library's full state dict, without the frozen parameters."""
        raise _missing(self, "trainable_state_dict", Capability.PARTIAL_STATE)

    def load_partial_state(self, state: Mapping[str, Tensor]) -> None:
        """Collective: load a part of a plain model's state, and leave the rest as it is."""
        raise _missing(self, "load_partial_state", Capability.PARTIAL_STATE)

    def load_from_rank0(self, state: Mapping[str, Tensor]) -> None:
        """Collective: load a plain model's state, which is empty except on rank 0."""
        raise _missing(self, "load_from_rank0", Capability.BROADCAST_LOAD)

    def optimizer_state(self) -> dict[str, Any]:
        """Collective: on every rank, the plain optimizer's `state_dict`, with names for indices."""
        raise _missing(self, "optimizer_state", Capability.OPTIMIZER_STATE)

    def load_optimizer_state(self, state: Mapping[str, Any]) -> None:
        """Collective: load what `optimizer_state` gives, which every rank has."""
        raise _missing(self, "load_optimizer_state", Capability.OPTIMIZER_STATE)

    def save_shards(self, directory: Path, optimizer: bool) -> None:
        """Collective: write the model's state, and the optimizer's if asked, without gathering."""
        raise _missing(self, "save_shards", Capability.SHARDED_CHECKPOINT)

    def start_saving(self, directory: Path, optimizer: bool) -> Callable[[], object]:
        """Collective: `save_shards`, but it returns as soon as training may go on. Returns what
        waits until all is written."""
        raise _missing(self, "start_saving", Capability.ASYNC_SAVE)

    def load_shards(self, directory: Path, optimizer: bool) -> None:
        """Collective: read what `save_shards` wrote."""
        raise _missing(self, "load_shards", Capability.SHARDED_CHECKPOINT)

    def save_whole(self, directory: Path) -> None:
        """Collective: write the model and its optimizer, unsharded, into a new folder."""
        raise _missing(self, "save_whole", Capability.WHOLE_CHECKPOINT)

    def load_whole(self, directory: Path) -> None:
        """Collective: read what `save_whole` wrote."""
        raise _missing(self, "load_whole", Capability.WHOLE_CHECKPOINT)

    def live_shards(self) -> dict[str, Tensor]:
        """This rank's part of each tensor in the library's sharded state dict, without a copy."""
        raise _missing(self, "live_shards", Capability.LIVE_SHARDS)

    def configure_state_dict(self, kind: StateKind, config: StateKind) -> None:
        """Select a kind of state dict, with the library's config object for the kind `config`."""
        raise _missing(self, "configure_state_dict", Capability.STATE_DICT_CONFIG)


class Adapter(ABC):
    """One sharding library. It is built without arguments, and holds nothing between cases."""

    name: str = ""
    """The name in reports; by default the class's."""
    version: str = "unknown"
    """The library's version, which known deviations are matched against."""
    capabilities: AbstractSet[Capability] = frozenset()
    """All that the library offers beyond the required part."""
    settings: AdapterSettings = AdapterSettings()
    """The defaults of what `--fsdp-option` may set. `__init__` already finds the chosen ones."""
    underlying: Adapter | None = None
    """The adapter of the library that this one is built on. Its known deviations then explain the
    cases that go wrong here in the same way, and demand no failure."""
    precision_bundles: Sequence[Precision] = ()
    """Settings that the library offers only together. One that also casts buffers takes the place
    of a recipe's precision that leaves them alone, for the library and the reference alike."""
    cpu_backend: bool = False
    """Give the world gloo for CPU tensors, beside the device's backend."""
    gradient_reduction: str = "mean"
    """What the library makes of the ranks' gradients: their "mean" or their "sum"."""
    wording: Mapping[Situation, Wording] = {}
    """How the library words its refusals and warnings."""
    deviations: Path | str | None = None
    """A file of known deviations that comes with the adapter."""
    cuda_on_sim: bool = False
    """For a library that names CUDA: on `sim`, point those calls at the simulator, before the
    adapter's module is imported. On any other device this does nothing."""

    def shims(self, device_type: str) -> Sequence[str]:
        """Each shim or non-default setting used on this type of device, for the report."""
        return ()

    @abstractmethod
    def shard(self, recipe: Recipe) -> Sharded:
        """Collective: build the model, shard it on `recipe.device` and build its optimizer."""

    def reset_library(self) -> None:  # noqa: B027 - most libraries have no such state
        """Put the library's singletons back as its import left them. Each rank calls this after
        each case that it has lived through, passed or not. Not collective."""

    def fit(self, recipe: Recipe, loop: Loop) -> dict[str, Tensor]:
        """Collective: shard as `shard` does, and train through the library's own loop or calls.

        Returns what `Sharded.full_state` would then, and keeps nothing."""
        raise _missing(self, "fit", Capability.FIT)

    def read_whole(self, directory: Path) -> dict[str, Tensor]:
        """The model's state in a whole checkpoint, as one process reads it without the library."""
        raise _missing(self, "read_whole", Capability.WHOLE_CHECKPOINT)

    def tunings(self, recipe: Recipe) -> Sequence[str]:
        """The values of `Options.tuning` that suit this recipe. Each stands for settings of the
        library's own, or for another way to spell the same request."""
        raise _missing(self, "tunings", Capability.TUNINGS)

    def wrap(self, module: nn.Module, wrapping: Wrapping) -> nn.Module:
        """Collective: make `module` a unit, and return what takes its place in its parent."""
        raise _missing(self, "wrap", Capability.WRAP)

    def manage(self, root: nn.Module, recipe: Recipe) -> Sharded:
        """Build the optimizer for a model that was wrapped by hand, in place of `recipe.model`."""
        raise _missing(self, "manage", Capability.WRAP)


class LoopAdapter(Adapter):
    """For a library that owns its loop. A case that needs single calls is `not-run`."""

    def shard(self, recipe: Recipe) -> Sharded:
        reason = "the case makes single calls, and the library runs only whole loops"
        raise of_kind(ErrorKind.OWN_LOOP, NotRun(reason))

    @abstractmethod
    def fit(self, recipe: Recipe, loop: Loop) -> dict[str, Tensor]:
        """As `Adapter.fit`. Declare `fit`, and each capability that this honours."""


ADAPTER_METHODS: Mapping[Capability, tuple[str, ...]] = {
    Capability.WRAP: ("wrap", "manage"),
    Capability.TUNINGS: ("tunings",),
    Capability.FIT: ("fit",),
    Capability.WHOLE_CHECKPOINT: ("read_whole",),
}
SHARDED_METHODS: Mapping[Capability, tuple[str, ...]] = {
    Capability.SUMMON: ("summon",),
    Capability.SUMMON_NAMES: ("named_parameters", "named_buffers"),
    Capability.LOCAL_PARAMETERS: ("local_parameters",),
    Capability.ROOT_MODULE: ("root_module",),
    Capability.FORWARD_METHODS: ("call_method",),
    Capability.UNSHARD: ("unshard", "reshard"),
    Capability.KEEP_GATHERED: ("keep_gathered",),
    Capability.RECOVERY: ("recover",),
    Capability.STEP_IN_BACKWARD: ("step_in_backward",),
    Capability.PARTIAL_STATE: ("trainable_state_dict", "load_partial_state"),
    Capability.FREEZE_LATER: ("set_trainable",),
    Capability.LATE_OPTIMIZER: ("rebuild_optimizer",),
    Capability.REDUCTION_HOOK: ("reduce_with",),
    Capability.NO_SYNC: ("no_sync",),
    Capability.NO_REPLICA_SYNC: ("no_replica_sync",),
    Capability.CLIP: ("clip_grad_norm",),
    Capability.LOSS_SCALING: ("loss_scale",),
    Capability.STATE_DICT: ("state_dict",),
    Capability.RANK0_STATE_DICT: ("rank0_state_dict",),
    Capability.LOAD_STATE_DICT: ("load_state_dict",),
    Capability.BROADCAST_LOAD: ("load_from_rank0",),
    Capability.OPTIMIZER_STATE: ("optimizer_state", "load_optimizer_state"),
    Capability.SHARDED_CHECKPOINT: ("save_shards", "load_shards"),
    Capability.WHOLE_CHECKPOINT: ("save_whole", "load_whole"),
    Capability.ASYNC_SAVE: ("start_saving",),
    Capability.PIPELINE_PARALLEL: ("run_schedule",),
    Capability.CONTEXT_PARALLEL: ("split_context",),
    Capability.LIVE_SHARDS: ("live_shards",),
    Capability.STATE_DICT_CONFIG: ("configure_state_dict",),
}
