"""A library that names CUDA runs on the simulator, if its adapter asks for that."""

import pytest

from support import SUITE, run_pytest, write

LIBRARY = """
    import os

    import torch
    from torch.cuda import Stream  # Bound, and asked, at import.

    import tinyfsdp.streams
    from tinyfsdp.adapter import TinyAdapter

    HAS_CUDA = torch.cuda.is_available()

    def cuda_streams(self, device):
        assert HAS_CUDA, "this library needs CUDA"
        self._api, self.gather, self.reduce = torch.cuda, Stream(), Stream(device=device.index)
        if os.environ.get("RACY"):
            type(self).lend = staticmethod(lambda tensor, stream: None)

    tinyfsdp.streams.Streams.__init__ = cuda_streams

    class Without(TinyAdapter):
        deviations = None

    class With(Without):
        cuda_on_sim = True
"""
CALLS = """
    import pickle

    import torch

    def test_calls(fsdp_world):
        device, cuda = fsdp_world.device, torch.cuda
        before = cuda.memory_allocated()
        made = [
            torch.ones(4).cuda(),
            torch.ones(4).to("cuda"),
            torch.ones(4, device="cuda"),
            torch.ones(4, device=cuda.current_device()),
            torch.zeros_like(torch.ones(4), device=torch.device("cuda", cuda.current_device())),
            torch.nn.Linear(4, 1, bias=False).cuda().weight,
            torch.nn.Linear(4, 1, bias=False).to(f"cuda:{device.index}").weight,
        ]
        assert all(each.device == device and each.is_cuda for each in made)
        assert cuda.memory_allocated() - before == 16 * len(made)
        with torch.autograd.forward_ad.dual_level():  # It scripts functions that call factories.
            assert torch.autograd.forward_ad.make_dual(made[0], made[1]).sum() == 4
        assert not torch.ones(1).is_cuda
        assert isinstance(device, torch.device)
        assert pickle.loads(pickle.dumps(device)) == device
        with torch.device("meta"):
            assert torch.empty(1).is_meta
        with torch.autocast("cuda", torch.bfloat16):
            assert (made[0][None] @ made[1][:, None]).dtype == torch.bfloat16
        side = cuda.Stream()
        with cuda.stream(side), cuda.nvtx.range("a"):
            assert cuda.current_stream() == side != cuda.default_stream()
            event = cuda.Event()
            event.record()
        cuda.current_stream().wait_event(event)
        assert isinstance(side, cuda.Stream)

    def test_calls_that_do_not_name_it(fsdp_world):
        device, cuda = fsdp_world.device, torch.cuda
        assert not torch.is_autocast_enabled()
        with cuda.amp.autocast(dtype=torch.bfloat16):
            assert torch.is_autocast_enabled() and torch.is_autocast_enabled("cuda")
            assert torch.get_autocast_gpu_dtype() == torch.get_autocast_dtype("cuda")
            assert torch.get_autocast_gpu_dtype() == torch.bfloat16
            assert InFloat.apply(torch.ones(1, device=device).half()).dtype == torch.float32
        torch.set_autocast_enabled(True)
        torch.set_autocast_gpu_dtype(torch.bfloat16)
        square = torch.ones(2, 2, device=device)
        assert (square @ square).dtype == torch.bfloat16
        torch.set_autocast_enabled(False)
        cuda._sleep(1000)
        assert torch.amp.GradScaler().scale(square).equal(square * 65536)
        with torch.random.fork_rng([device.index]):
            first = torch.rand(3, device=device)
        states = cuda.get_rng_state_all()
        assert torch.rand(3, device=device).equal(first)
        cuda.set_rng_state_all(states)
        assert torch.rand(3, device=device).equal(first)
        generator = torch.Generator(device="cuda")
        assert isinstance(generator, torch.Generator) and generator.device.type == "sim"
        one = cuda.FloatTensor([1])
        assert isinstance(one, cuda.FloatTensor) and not isinstance(one, cuda.IntTensor)
        torch.distributed.all_reduce(one, group=torch.distributed.new_group(backend="nccl"))
        assert (one.device, one.item()) == (device, fsdp_world.size)

    class InFloat(torch.autograd.Function):
        @staticmethod
        @torch.cuda.amp.custom_fwd(cast_inputs=torch.float32)
        def forward(ctx, x):
            return x + 1
"""
CLAUSES = (*SUITE, "--fsdp-device=sim", "--fsdp-clause=memory.peaks,stream.accumulation")


@pytest.fixture
def folder(tmp_path):
    write(tmp_path, library=LIBRARY, test_calls=CALLS)
    return tmp_path


def test_calls_that_name_cuda_reach_the_simulator(folder):
    run = run_pytest(folder, "test_calls.py", "--fsdp-impl=library.py:With", "--fsdp-device=sim")
    assert run.statuses == {
        "test_calls[w2]": "passed",
        "test_calls_that_do_not_name_it[w2]": "passed",
    }, run.output
    assert run.report["implementation"]["cuda_on_sim"]
    assert "cuda_on_sim: " in run.output


@pytest.mark.slow
def test_memory_and_race_clauses_apply(folder):
    run = run_pytest(folder, *CLAUSES, "--fsdp-impl=library.py:With", env={"RACY": "1"})
    assert run.statuses == {"memory.peaks[w2]": "passed", "stream.accumulation[w2]": "failed"}
    assert "stream race" in run.output


@pytest.mark.rare
def test_the_switch_is_off_by_default(folder):
    run = run_pytest(folder, *CLAUSES, "--fsdp-impl=library.py:Without")
    assert run.output.count("this library needs CUDA") >= 2
    assert not run.report["implementation"]["cuda_on_sim"]
