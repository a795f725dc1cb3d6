"""Inductor on `sim`: the CPU's C++ kernels, on the device's memory.

Inductor imports this when it first compiles, by asking `torch.sim` for these classes.
"""

from typing import Any

import torch
from torch._dynamo.device_interface import CpuInterface, register_interface_for_device
from torch._inductor import config
from torch._inductor.codegen import wrapper
from torch._inductor.codegen.common import register_device_op_overrides
from torch._inductor.codegen.cpp import CppScheduling as Scheduling
from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu as CppWrapperCodegen
from torch._inductor.codegen.cpu_device_op_overrides import CpuDeviceOpOverrides
from torch._inductor.codegen.wrapper_fxir import WrapperFxCodegen
from torch._inductor.scheduler import BaseSchedulerNode

from . import _device_module

__all__ = ["CppWrapperCodegen", "PythonWrapperCodegen", "Scheduling", "WrapperFxCodegen"]


class PythonWrapperCodegen(wrapper.PythonWrapperCodegen):
    @staticmethod
    def create(is_subgraph: bool, *args: Any, **kwargs: Any) -> Any:
        if is_subgraph:
            return wrapper.PythonWrapperCodegen.create(is_subgraph, *args, **kwargs)
        return PythonWrapperCodegen()  # type: ignore[no-untyped-call]

    def _generate_kernel_call_helper(self, kernel_name: str, call_args: Any, **more: Any) -> None:
        """A kernel takes bare pointers, so an operator first says what it reads and writes."""
        if more["device"].type == "sim":
            typed = zip(map(str, call_args), more["arg_types"], strict=True)
            pointers = [(name, kind) for name, kind in typed if kind.endswith("*")]
            reads, writes = (
                ", ".join(name for name, kind in pointers if kind.startswith("const") == is_read)
                for is_read in (True, False)
            )
            launch = f"torch.ops.fsdp_sim.compiled_kernel([{reads}], [{writes}])"
            self.writeline(launch)  # type: ignore[no-untyped-call]
        more["device"] = torch.device("cpu")
        super()._generate_kernel_call_helper(kernel_name, call_args, **more)


class _Interface(CpuInterface):
    current_device = staticmethod(_device_module.current_device)
    device_count = staticmethod(_device_module.device_count)
    synchronize = staticmethod(_device_module.synchronize)


def _has_cpu_kernels(node: BaseSchedulerNode) -> bool:
    """The scheduler must not try the fusions that only a GPU's code generator has."""
    return (device := node.get_device()) is not None and device.type in ("cpu", "sim")


register_interface_for_device("sim", _Interface)
register_device_op_overrides("sim", CpuDeviceOpOverrides())
BaseSchedulerNode.is_cpu = _has_cpu_kernels  # type: ignore[assignment]
# Inductor takes an unknown device for CUDA. It is the default that changes, since a setting would
# hold for one thread, and backward compiles on another.
config._config["cuda_backend"].default = "cpp"  # type: ignore[attr-defined]
