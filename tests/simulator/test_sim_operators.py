"""Operators give the CPU's results, with CUDA's dtype rules."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

LOW = [torch.float16, torch.bfloat16]

EXPRESSIONS = {
    "broadcast": lambda x: x + x[0] * 2,
    "in-place-on-view": lambda x: (x[1:, ::2].mul_(3), x),
    "same-tensor-twice": lambda x: x.add_(x),
    "out-is-resized": lambda x: torch.cat([x, x.t() @ x], out=x.new_empty(0)),
    "data-dependent-shape": lambda x: (x[x > 0], x.nonzero(), x.round().unique()),
    "several-results": lambda x: (*x.sort(), *x.max(dim=1), *x.topk(2)),
    "index-put": lambda x: x.index_put([torch.tensor([0, 2])], torch.tensor(7.0)),
    "cpu-scalars": lambda x: torch.where(x > torch.tensor(0.0), torch.tensor(2.0) * x, 1.0),
    "fill-with-cpu-scalar": lambda x: x.masked_fill(x > 0, torch.tensor(3.0)),
    "views": lambda x: (x.unfold(1, 2, 1), x.t().reshape(-1), x.view(torch.int32)),
    "conjugate": lambda x: torch.view_as_complex(x.view(3, 2, 2)).conj().exp(),
    "resize": lambda x: x.resize_(5, 4)[:3],
    "set": lambda x: x.new_empty(0).set_(x.untyped_storage(), 2, (2, 2), (4, 1)),
    "factories": lambda x: (
        torch.arange(5, device=x.device),
        torch.tril_indices(3, 3, device=x.device),
    ),
    "foreach": lambda x: torch._foreach_norm(torch._foreach_mul([x, x[0]], 2.0)),
    "empty": lambda x: (x[:0].sum(), x[:0] @ x.t()),
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_expression_matches_the_cpu(sim, name):
    values = torch.randn(3, 4)
    actual = EXPRESSIONS[name](values.to(sim))
    assert_close(actual, EXPRESSIONS[name](values), check_device=False, rtol=0, atol=0)
    assert {each.device for each in actual} == {sim}


LAYERS = {
    "embedding": lambda: (nn.Embedding(7, 3), torch.randint(7, (2, 5))),
    "layer-norm": lambda: (nn.LayerNorm(5), torch.randn(3, 5)),
    "rms-norm": lambda: (nn.RMSNorm(5), torch.randn(3, 5)),
    "group-norm": lambda: (nn.GroupNorm(2, 4), torch.randn(3, 4, 5)),
    "batch-norm": lambda: (nn.BatchNorm2d(3), torch.randn(2, 3, 4, 4)),
    "batch-norm-eval": lambda: (nn.BatchNorm1d(3).eval(), torch.randn(4, 3)),
    "conv1d": lambda: (nn.Conv1d(4, 6, 3, groups=2), torch.randn(2, 4, 7)),
    "conv2d": lambda: (nn.Conv2d(3, 5, 3, stride=2, bias=False), torch.randn(2, 3, 7, 7)),
    "transposed-conv": lambda: (nn.ConvTranspose2d(3, 5, 2), torch.randn(2, 3, 4, 4)),
    "transformer": lambda: (nn.TransformerEncoderLayer(6, 2, 9, 0.0), torch.randn(5, 2, 6)),
    "lstm": lambda: (nn.LSTMCell(3, 5), torch.randn(2, 3)),
    "gru": lambda: (nn.GRU(3, 5, num_layers=2, bias=False), torch.randn(4, 2, 3)),
}


def forward_and_backward(layer, inputs):
    output = layer(inputs.requires_grad_(inputs.is_floating_point()))
    output = output[0] if isinstance(output, tuple) else output
    output.backward(torch.arange(output.numel()).remainder(5).sub(2).view_as(output).to(output))
    grads = [each.grad for each in (inputs, *layer.parameters()) if each.requires_grad]
    return [output, *grads, *layer.buffers()]


@pytest.mark.parametrize("name", LAYERS)
def test_layer_matches_the_cpu(sim, name):
    layer, inputs = LAYERS[name]()
    actual = forward_and_backward(copy.deepcopy(layer).to(sim), inputs.to(sim))
    assert_close(actual, forward_and_backward(layer, inputs), check_device=False)


@pytest.mark.parametrize("dtype", LOW, ids=str)
@pytest.mark.parametrize("name", ["conv2d", "layer-norm", "batch-norm"])
def test_low_precision_is_fp32_rounded_once(sim, name, dtype):
    layer, inputs = (each.to(dtype) for each in LAYERS[name]())
    actual = forward_and_backward(copy.deepcopy(layer).to(sim), inputs.to(sim))
    exact = forward_and_backward(layer.float(), inputs.float())
    expected = [each.to(dtype) if each.is_floating_point() else each for each in exact]
    assert_close(actual, expected, check_device=False, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", LOW, ids=str)
def test_low_precision_products(sim, dtype):
    left, right = torch.randn(2, 9, 9).to(dtype)
    expected = (left.float() @ right.float()).to(dtype)
    left, right = left.to(sim), right.to(sim)
    assert torch.equal((left @ right).cpu(), expected)
    assert torch.equal(torch.mm(left, right, out=left.new_empty(0)).cpu(), expected)
    assert torch.equal(torch.zeros_like(left).addmm_(left, right).cpu(), expected)


@pytest.mark.parametrize("dtype", LOW, ids=str)
def test_batch_norm_takes_fp32_weights_beside_low_precision(sim, dtype):
    results = forward_and_backward(nn.BatchNorm1d(3).to(sim), torch.randn(4, 3).to(sim, dtype))
    assert [each.dtype for each in results] == [dtype] * 2 + [torch.float32] * 4 + [torch.int64]


@pytest.mark.parametrize("dtype", LOW, ids=str)
def test_autocast_follows_cuda(sim, dtype):
    full = torch.rand(3, 3, device=sim)
    low = full.to(dtype)
    with torch.autocast("sim", dtype):
        assert F.linear(full, full, full[0]).dtype == dtype
        assert torch.einsum("ij,jk", full, low).dtype == dtype
        assert F.scaled_dot_product_attention(full, low, full).dtype == dtype
        assert F.layer_norm(low, [3], full[0]).dtype == torch.float32
        assert low.softmax(0).dtype == low.sum().dtype == low.norm().dtype == torch.float32
        assert low.sum(dtype=dtype).dtype == low.relu().dtype == dtype
        assert torch.dot(low[0], full[0]).dtype == torch.float32
        assert torch.dot(low[0], low[0]).dtype == dtype
        assert (full.double() @ full.double()).dtype == torch.float64
        assert (full.cpu() @ full.cpu()).dtype == torch.float32
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            F.binary_cross_entropy(full, full)


@pytest.mark.parametrize(
    "options", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str
)
@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW"])
def test_optimizer_with_loss_scaling_matches_the_cpu(sim, name, options):
    def train(model, inputs):
        optimizer = getattr(torch.optim, name)(model.parameters(), lr=0.1, **options)
        scaler = torch.amp.GradScaler(inputs.device.type, init_scale=16.0)
        for factor in (1.0, torch.inf, 1.0):
            optimizer.zero_grad()
            scaler.scale(model(inputs).square().sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        return model.state_dict(), scaler.get_scale()

    model, inputs = nn.Linear(3, 2), torch.randn(4, 3)
    actual = train(copy.deepcopy(model).to(sim), inputs.to(sim))
    assert_close(actual, train(model, inputs), check_device=False)


def test_random_numbers_come_from_the_device_generator(sim):
    def draw():
        ones = torch.ones(50, device=sim)
        return torch.cat([torch.randn_like(ones), F.dropout(ones), torch.randperm(9, device=sim)])

    cpu_state = torch.get_rng_state()
    first, second = draw(), draw()
    assert torch.equal(torch.get_rng_state(), cpu_state)
    assert not torch.equal(first, second)
    assert set(first[50:100].tolist()) == {0.0, 2.0}
    torch.manual_seed(0)
    assert torch.equal(draw(), first)
    assert not torch.equal(first[:50].cpu(), torch.randn(50))
    own = torch.Generator(sim).manual_seed(0)
    assert torch.equal(torch.randn(50, device=sim, generator=own), first[:50])
    assert torch.equal(draw(), second)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_replays_dropout(sim, reentrant):
    ones = torch.ones(50, device=sim, requires_grad=True)
    output = checkpoint(F.dropout, ones, use_reentrant=reentrant)
    output.sum().backward()
    assert torch.equal(ones.grad, output)


def test_save_load_and_deepcopy_keep_device_and_sharing(sim):
    whole = torch.randn(6, device="sim:1")
    file = io.BytesIO()
    torch.save([whole, whole[2:]], file)
    file.seek(0)
    for first, second in (torch.load(file), copy.deepcopy([whole, whole[2:]])):
        assert_close(first, whole)
        assert second.data_ptr() == first[2:].data_ptr() != whole[2:].data_ptr()


def test_streams_and_events_have_identities(sim):
    default, first, second = (
        torch.sim.current_stream(),
        torch.sim.Stream(),
        torch.sim.Stream("sim:1"),
    )
    assert default == torch.sim.default_stream()
    assert len({default, first, torch.sim.Stream(priority=-1)}) == 3
    with torch.sim.stream(first):
        event = torch.sim.current_stream().record_event()
        with torch.sim.stream(second):
            second.wait_event(event)
            assert (torch.sim.current_stream(), torch.sim.current_device()) == (second, 1)
        assert (torch.sim.current_stream(), torch.sim.current_device()) == (first, 0)
    assert torch.sim.current_stream() == default
    assert event.query()


def test_backward_runs_on_the_stream_of_forward(sim):
    stream, seen = torch.sim.Stream(), []
    with torch.sim.stream(stream):
        doubled = torch.ones(2, device=sim, requires_grad=True) * 2
        doubled.register_hook(lambda _: seen.append(torch.sim.current_stream()))
        loss = doubled.sum()
    loss.backward()
    assert seen == [stream]
