"""Which nodes may run together."""

import json
import socket
from dataclasses import replace

import pytest
import torch.distributed as dist

from fsdp_conformance.harness.messages import Hello, Implementation
from fsdp_conformance.harness.nodes.launch import Launch
from fsdp_conformance.harness.nodes.muster import arrive, facts, muster
from fsdp_conformance.harness.target import Target

LAUNCH = Launch(0, 2, False, 2, "127.0.0.1", 0, "", True)
LIBRARY = Implementation("mine", ["mine"], "1.0", [], [], None, False)
HELLO = Hello(Target("sim", "simccl", ""), LIBRARY, "2.13.0")


def meet(other):
    store = dist.HashStore()
    store.set("facts/1", json.dumps({"host": socket.gethostname(), **other}))
    store.add("mustered", 1)
    return muster(LAUNCH, store, facts(HELLO, 0, False), print, 1)


def test_equal_nodes_are_named():
    assert meet(facts(HELLO, 0, False))[1] == f"node 1 ({socket.gethostname()})"


@pytest.mark.parametrize(
    ("other", "said"),
    [
        (facts(replace(HELLO, torch="2.14.0"), 0, False), "differ in torch: .*2.13.0.*2.14.0"),
        (facts(HELLO, 0, False) | {"the suite": "0.0"}, r"differ in the suite: .*\(sources \w+\)"),
        (facts(HELLO, 1, False), "differ in the options"),
        (facts(HELLO, 0, False) | {"host": "elsewhere"}, "sim's ranks talk over loopback"),
        ({"problem": "no such adapter"}, "node 1 .* cannot start: no such adapter"),
    ],
    ids=["torch", "suite", "seed", "machine", "problem"],
)
def test_unequal_nodes_are_refused(other, said):
    with pytest.raises(pytest.UsageError, match=said):
        meet(other)


def test_a_store_out_of_reach_is_named():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with pytest.raises(pytest.UsageError, match=f"node 1 cannot reach .* at 127.0.0.1:{port}"):
        arrive(replace(LAUNCH, node=1, port=port), 0.2)
