"""Linear layers with quantised weights, in the ways of float8 training, NF4 and QLoRA.

Each is also a plain module, whose forward quantises as the gathered form does. Scales are powers
of two, so that float32 and float64 give the same codes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Generator, Tensor, nn
from torch.nn import functional
from torch.utils import _pytree

aten = torch.ops.aten
_LAYOUT = {
    *(aten.detach, aten.alias, aten.clone, aten.empty_like, aten.new_zeros, aten.as_strided),
    *(aten.view, aten.slice, aten.split, aten._pin_memory),
}
"""The operators that a sharding library needs, and that keep the subclass."""


class Wrapper(Tensor):
    """A tensor that consists of `parts`, each of its own shape, and of a `scale`."""

    parts: tuple[Tensor, ...]
    scale: Tensor | None
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls: type[Any], parts: Sequence[Tensor], dtype: torch.dtype, scale: Tensor | None = None
    ) -> Any:
        first = parts[0]
        layout: dict[str, Any] = {"strides": first.stride(), "device": first.device}
        made: Any = Tensor._make_wrapper_subclass(cls, first.shape, dtype=dtype, **layout)
        made.parts, made.scale = tuple(parts), scale
        return made

    def __init__(
        self, parts: Sequence[Tensor], dtype: torch.dtype, scale: Tensor | None = None
    ) -> None:
        pass

    def value(self) -> Tensor:
        """As a plain tensor."""
        raise NotImplementedError

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}(size={tuple(self.shape)}, dtype={self.dtype})"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("part_"):
            return self.parts[int(name.removeprefix("part_"))]
        raise AttributeError(name)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return [f"part_{index}" for index in range(len(self.parts))], (self.dtype, self.scale)

    @classmethod
    def __tensor_unflatten__(cls, parts: dict[str, Tensor], more: Any, *_: object) -> Self:
        return cls(list(parts.values()), *more)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first, name = kwargs or {}, args[0], op.overloadpacket
        if isinstance(first, Wrapper):
            moves = name is aten._to_copy and kwargs.get("dtype") in (None, first.dtype)
            if name in _LAYOUT or moves:
                given = {key: each for key, each in kwargs.items() if key != "dtype"}
                return first._map(lambda part: op(part, *args[1:], **given))
            if name is aten.copy_:
                return first._assign(args[1])
        if name is torch.ops.c10d.scatter_ and isinstance(first[0], Wrapper):
            return first, _scatter_parts(op, args)
        plain_args, plain_kwargs = _pytree.tree_map_only(Wrapper, _value, (args, kwargs))
        result = op(*plain_args, **plain_kwargs)
        return first if op._schema.is_mutable and result is plain_args[0] else result

    def _map(self, change: Callable[[Tensor], Any]) -> Any:
        results = [change(part) for part in self.parts]
        if isinstance(results[0], Tensor):
            return type(self)(results, self.dtype, self.scale)
        return [type(self)(each, self.dtype, self.scale) for each in zip(*results, strict=True)]

    def _assign(self, source: Tensor) -> Self:
        given = source.parts if type(source) is type(self) else self._parts_of(_value(source))
        for part, new in zip(self.parts, given, strict=True):
            part.copy_(new)
        return self

    @staticmethod
    def _parts_of(value: Tensor) -> Sequence[Tensor]:
        return [value]


def _value(tensor: Tensor) -> Tensor:
    return tensor.value() if isinstance(tensor, Wrapper) else tensor


def _part(index: int, tensor: Wrapper) -> Tensor:
    return tensor.parts[index]


def _scatter_parts(scatter: Any, args: Sequence[Any]) -> Any:
    """A whole state that holds subclasses is loaded this way. Returns the last part's work."""
    for index in range(len(args[0][0].parts)):
        parts = _pytree.tree_map_only(Wrapper, partial(_part, index), args[:2])
        _, work = scatter(*parts, *args[2:4], async_op=True)
        work.wait()
    return work


def _padded(part: Tensor, rows: int, ranks: int) -> Tensor:
    """Every rank must send as many rows as the first has."""
    missing = -(-rows // ranks) - len(part)
    return torch.cat([part, part.new_zeros(missing, *part.shape[1:])])


def _in_bf16(value: Tensor) -> Tensor:
    """Codes are taken from this, so that they are the same under mixed precision."""
    return value.bfloat16().to(value.dtype)


def _scale_for(largest: Tensor) -> Tensor:
    return torch.exp2(largest.frexp().exponent.to(largest.dtype) - 6)


class Codes(Wrapper):
    """A weight as it is gathered: one byte for each element, and one scale."""

    def value(self) -> Tensor:
        assert self.scale is not None
        return self.parts[0].to(self.dtype) * self.scale.to(self.dtype)


class Master(Wrapper):
    """A trainable weight in full precision, which is gathered as `Codes`."""

    def value(self) -> Tensor:
        return self.parts[0]

    def fsdp_pre_all_gather(
        self, mesh: Any, size: torch.Size, stride: Any, module: Any, policy: Any
    ) -> tuple[tuple[Tensor], Tensor]:
        shard = _padded(_in_bf16(self.value()), size[0], mesh.size())
        largest = shard.abs().max()
        dist.all_reduce(largest, dist.ReduceOp.MAX, mesh.get_group())
        scale = _scale_for(largest)
        return ((shard / scale).round().to(torch.int8),), scale

    def fsdp_post_all_gather(
        self, parts: Sequence[Tensor], scale: Tensor, dtype: torch.dtype, *, out: Any = None
    ) -> tuple[Codes, Sequence[Tensor]] | None:
        if out is None:
            return Codes(parts, dtype, scale), parts
        out.scale = scale
        return None


class Compact(Wrapper):
    """A frozen weight that is two bytes an element at rest and on the wire: a mantissa and an
    exponent, in tensors of different dtypes."""

    @staticmethod
    def _parts_of(value: Tensor) -> Sequence[Tensor]:
        mantissa, exponent = value.frexp()
        return (64 * mantissa).round().to(torch.int8), (exponent + 64).to(torch.uint8)

    def value(self) -> Tensor:
        mantissa, exponent = self.parts
        return (mantissa.float() * torch.exp2(exponent.float() - 70)).to(self.dtype)

    def fsdp_pre_all_gather(
        self, mesh: Any, size: torch.Size, stride: Any, module: Any, policy: Any
    ) -> tuple[tuple[Tensor, ...], None]:
        return tuple(_padded(part, size[0], mesh.size()) for part in self.parts), None

    def fsdp_post_all_gather(
        self, parts: Sequence[Tensor], _: None, dtype: torch.dtype, *, out: Any = None
    ) -> tuple[Compact, Sequence[Tensor]] | None:
        return (Compact(parts, dtype), parts) if out is None else None


torch.serialization.add_safe_globals([Master, Compact])


class _Linear(torch.autograd.Function):
    """Backward decodes the weight again, so that only its gathered form is kept. The gradient goes
    straight through the rounding."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, decode: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.decode = decode
        ctx.save_for_backward(x, weight)
        return functional.linear(x, decode(weight).to(x.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight = ctx.saved_tensors
        of_weight = grad.T @ x if ctx.needs_input_grad[1] else None
        return grad @ ctx.decode(weight).to(x.dtype), of_weight, None


_linear: Callable[..., Tensor] = _Linear.apply


class Quantised(nn.Module):
    """A square layer. With `plain` its weight is an ordinary tensor of the same value."""

    weight: nn.Parameter
    gathered: type[Wrapper] | None = None
    """What its own methods make of the weight."""

    def forward(self, x: Tensor) -> Tensor:
        return _linear(x, self.weight, self.decode)

    def decode(self, weight: Tensor) -> Tensor:
        if self.gathered and not isinstance(weight, self.gathered):
            found, wanted = type(weight).__name__, self.gathered.__name__
            raise AssertionError(f"the weight must be gathered as {wanted}, and is a {found}")
        return _value(weight)

    def weight_in(self, state: Mapping[str, Tensor]) -> Tensor:
        """The plain layer's weight, from the state of one that is not plain."""
        return _value(state["weight"])


def initial_weight(width: int) -> Tensor:
    return (2 * torch.rand(width, width) - 1) * math.sqrt(3 / width)


class Scaled(Quantised):
    """It trains, and computes with codes that follow its largest element. That lies just below a
    power of two, all along the last row, so that a step soon changes the scale."""

    def __init__(self, width: int, plain: bool) -> None:
        super().__init__()
        value = initial_weight(width)
        edge = 64 * _scale_for(value.abs().max()) * (1 - 2**-8)
        value[-1] = edge * (-1) ** torch.arange(width)
        self.gathered = None if plain else Codes
        self.weight = nn.Parameter(value if plain else Master([value], value.dtype))

    def decode(self, weight: Tensor) -> Tensor:
        if self.gathered:
            return super().decode(weight)
        value = _in_bf16(weight)
        scale = _scale_for(value.abs().max())
        return (value / scale).round() * scale


class Frozen(Quantised):
    def __init__(self, width: int, plain: bool) -> None:
        super().__init__()
        compact = Compact(Compact._parts_of(initial_weight(width)), torch.float32)
        self.gathered = None if plain else Compact
        self.weight = nn.Parameter(compact.value() if plain else compact, requires_grad=False)


class Packed(Quantised):
    """Frozen codes of one byte, in a parameter whose dtype says nothing about them. As floats, some
    are denormal or not a number, so that any arithmetic on them does harm."""

    def __init__(self, width: int, plain: bool, storage: torch.dtype) -> None:
        super().__init__()
        self.width, self.plain = width, plain
        codes = torch.randint(256, (-(-(width**2) // 4) * 4,), dtype=torch.uint8)
        codes[:12] = torch.tensor([1, 0, 128, 127, 1, 0, 0, 0, 0, 0, 0, 128])
        weight = self._unpack(codes) if plain else codes.view(storage)
        self.weight = nn.Parameter(weight, requires_grad=False)

    def _unpack(self, stored: Tensor) -> Tensor:
        codes = stored.detach().view(torch.int8)[: self.width**2]
        return codes.view(self.width, -1).float() / (64 << self.width.bit_length() // 2)

    def decode(self, weight: Tensor) -> Tensor:
        return weight if self.plain else self._unpack(weight)

    def weight_in(self, state: Mapping[str, Tensor]) -> Tensor:
        return self._unpack(state["weight"])


class Adapted(nn.Module):
    """A quantised layer, and beside it a trainable bias."""

    def __init__(self, base: Quantised, width: int) -> None:
        super().__init__()
        self.base = base
        self.bias = nn.Parameter(torch.rand(width) - 0.5)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = (self.base(x) + self.bias).tanh()
        return y


Kind = Callable[[int, bool], Quantised]


class QuantisedStack(nn.Sequential):
    def __init__(self, kind: Kind, plain: bool, depth: int, width: int) -> None:
        super().__init__(*(Adapted(kind(width, plain), width) for _ in range(depth)))
        self.width = width

    def batch(self, generator: Generator) -> tuple[Tensor]:
        return (torch.randn(3, self.width, generator=generator),)
