"""``torch.sim``: what torch and FSDP libraries expect of a device module like ``torch.cuda``."""

import contextlib
from collections.abc import Iterable, Iterator

import torch

_Device = torch.device | str | int | None

Stream = torch.Stream
Event = torch.Event

# Activation checkpointing saves the random state only of devices that say this.
_initialized = True


def _index(device: _Device) -> int:
    if device is None or isinstance(device, int):
        return current_device() if device is None else device
    device = torch.device(device)
    if device.type != "sim":
        raise ValueError(f"Expected a sim device, but got: {device}")
    return current_device() if device.index is None else device.index


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def _lazy_init() -> None:
    """Without this, torch 2.11 takes the device for unused, and `synchronize` does nothing."""


def _is_in_bad_fork() -> bool:
    return False


def device_count() -> int:
    return torch._C._accelerator_hooks_device_count()


def current_device() -> int:
    return torch.accelerator.current_device_index()


def set_device(device: _Device) -> None:
    torch.accelerator.set_device_index(_index(device))


def get_device_name(device: _Device = None) -> str:
    return "simulated accelerator"


@contextlib.contextmanager
def device(device: _Device) -> Iterator[None]:
    """Make a device the current one for a while."""
    previous = current_device()
    set_device(device)
    try:
        yield
    finally:
        set_device(previous)


def synchronize(device: _Device = None) -> None:
    torch.accelerator.synchronize(_index(device))


def current_stream(device: _Device = None) -> torch.Stream:
    return torch.accelerator.current_stream(_index(device))


def default_stream(device: _Device = None) -> torch.Stream:
    current = current_stream(device)
    return Stream(stream_id=0, device_index=current.device_index, device_type=current.device_type)


def set_stream(stream: torch.Stream) -> None:
    torch.accelerator.set_stream(stream)


class StreamContext:
    """Makes a stream, and its device, the current ones for a while. `None` changes nothing."""

    def __init__(self, stream: torch.Stream | None) -> None:
        self.stream = stream
        self._previous: list[tuple[torch.Stream, torch.Stream]] = []

    def __enter__(self) -> None:
        if self.stream is not None:
            self._previous.append((current_stream(self.stream.device_index), current_stream()))
            set_stream(self.stream)

    def __exit__(self, *exception: object) -> None:
        if self.stream is not None:
            for previous in self._previous.pop():
                set_stream(previous)


def stream(stream: torch.Stream | None) -> StreamContext:
    return StreamContext(stream)


def is_current_stream_capturing() -> bool:
    return False


def _generator(device: _Device) -> torch.Generator:
    generator: torch.Generator = torch.ops.fsdp_sim.default_generator(_index(device))
    return generator


def manual_seed(seed: int) -> None:
    _generator(None).manual_seed(seed)


def manual_seed_all(seed: int) -> None:
    for index in range(device_count()):
        _generator(index).manual_seed(seed)


def initial_seed() -> int:
    return _generator(None).initial_seed()


def get_rng_state(device: _Device = None) -> torch.Tensor:
    return _generator(device).get_state()


def set_rng_state(new_state: torch.Tensor, device: _Device = None) -> None:
    _generator(device).set_state(new_state)


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state(index) for index in range(device_count())]


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


def seed() -> None:
    _generator(None).seed()


def seed_all() -> None:
    seed()
    manual_seed_all(initial_seed())


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return True


def _sleep(cycles: int) -> None:
    """Nothing runs late here, so nothing can be held up."""


def memory_stats(device: _Device = None) -> dict[str, int]:
    return torch.accelerator.memory_stats(_index(device))


def _allocated_bytes(device: _Device, statistic: str) -> int:
    # torch.accelerator flattens and sorts every statistic first, which takes far longer.
    statistics = torch._C._accelerator_getDeviceStats(_index(device))
    return int(statistics["allocated_bytes"]["all"][statistic])


def memory_allocated(device: _Device = None) -> int:
    return _allocated_bytes(device, "current")


def max_memory_allocated(device: _Device = None) -> int:
    return _allocated_bytes(device, "peak")


def memory_reserved(device: _Device = None) -> int:
    return torch.accelerator.memory_reserved(_index(device))


def max_memory_reserved(device: _Device = None) -> int:
    return torch.accelerator.max_memory_reserved(_index(device))


def reset_peak_memory_stats(device: _Device = None) -> None:
    torch._C._accelerator_resetPeakStats(_index(device))


def reset_accumulated_memory_stats(device: _Device = None) -> None:
    torch._C._accelerator_resetAccumulatedStats(_index(device))


def memory_summary(device: _Device = None) -> str:
    return f"{memory_allocated(device)} bytes allocated, {max_memory_allocated(device)} at most"


def empty_cache() -> None:
    torch._C._accelerator_emptyCache()


def __getattr__(name: str) -> object:
    """Inductor asks for its code generators here. They are slow to import."""
    if name not in ("Scheduling", "PythonWrapperCodegen", "CppWrapperCodegen", "WrapperFxCodegen"):
        raise AttributeError(f"module 'torch.sim' has no attribute {name!r}")
    from . import _inductor

    return getattr(_inductor, name)
