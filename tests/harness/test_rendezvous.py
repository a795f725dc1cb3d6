"""Which nodes may run together."""

import json
import socket
from dataclasses import replace

import pytest
import torch.distributed as dist
from msgspec import structs

from fsdp_conformance.harness.controller import rendezvous
from fsdp_conformance.harness.controller.rendezvous import arrive, facts
from fsdp_conformance.harness.protocol.implementation import Implementation
from fsdp_conformance.harness.protocol.launch import Launch
from fsdp_conformance.harness.protocol.messages.fork_server import Hello
from fsdp_conformance.harness.protocol.target import Target

LAUNCH = Launch(0, 2, False, 2, "127.0.0.1", 0, "", True)
LIBRARY = Implementation("mine", "1.0", "mine", [], [], [])
HELLO = Hello(Target("sim", "simccl", ""), LIBRARY, "2.13.0", [])


def meet(other):
    store = dist.HashStore()
    store.set("facts/1", json.dumps({"host": socket.gethostname(), **other}))
    store.add("met", 1)
    return rendezvous.meet(LAUNCH, store, facts(HELLO, 0, False), print, 1, one_machine=True)


def test_equal_nodes_are_named():
    assert meet(facts(HELLO, 0, False))[1] == f"node 1 ({socket.gethostname()})"


@pytest.mark.parametrize(
    ("other", "said"),
    [
        (
            facts(structs.replace(HELLO, torch="2.14.0"), 0, False),
            "differ in torch: .*2.13.0.*2.14.0",
        ),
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
