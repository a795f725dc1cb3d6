"""The models have the sizes and properties that the clauses rely on."""

import copy

import pytest
import torch
from torch import nn

from fsdp_conformance import models
from fsdp_conformance.harness import HostMeter, default_loss
from fsdp_conformance.harness.probes.structures import named_tensors
from fsdp_conformance.models.decoder import Decoder
from fsdp_conformance.suites._optimizers import muon
from fsdp_conformance.suites._units import owned

SMALL = [
    models.Bundled,
    models.Dense,
    models.Hollow,
    models.Nested,
    models.Parameterless,
    models.SingleLinear,
    models.SmallIntegers,
    models.WithExtras,
    models.narrow_resnet,
]


def batch(model, seed=0):
    return model.batch(torch.Generator().manual_seed(seed))


def unit_sizes(model):
    named = dict(model.named_parameters())
    return [
        sum(weight.numel() for weight in owned(named, unit, model.UNITS).values())
        for unit in ("", *model.UNITS)
    ]


@pytest.mark.parametrize("factory", SMALL)
def test_every_element_gets_a_gradient(factory):
    model = factory()
    loss = default_loss(model(*batch(model)))
    loss.backward()
    assert loss.isfinite()
    assert [name for name, weight in model.named_parameters() if not weight.grad.all()] == []


@pytest.mark.parametrize("factory", SMALL)
def test_batches_depend_on_the_generator_alone(factory):
    model = factory()
    first, again, other = (named_tensors(batch(model, seed), "") for seed in (1, 1, 2))
    assert all(torch.equal(first[name], again[name]) for name in first)
    assert not torch.equal(first["[0]"], other["[0]"])


def test_unit_sizes():
    assert unit_sizes(models.Nested()) == [49, 53, 35, 18]
    assert unit_sizes(models.Hollow()) == [0, 53, 35, 18]
    assert sum(weight.numel() for weight in models.SingleLinear().parameters()) == 121


def test_extras_leave_the_other_weights_alone():
    states = []
    for extras in (1, 3):
        torch.manual_seed(0)
        states.append(models.WithExtras(extras).state_dict())
    assert {name.rpartition(".")[0] for name in states[1].keys() - states[0].keys()} == set(
        models.WithExtras.extra_paths(3)[1:]
    )
    assert all(torch.equal(value, states[1][name]) for name, value in states[0].items())


def test_reset_parameters_initialises_every_tensor():
    with torch.device("meta"):
        model = models.Nested()
    model.to_empty(device="cpu")
    tensors = [*model.parameters(), *model.buffers()]
    for tensor in tensors:
        tensor.detach().zero_()
    for module in model.modules():
        module.reset_parameters()
    assert all(tensor.all() for tensor in tensors)


def test_small_integers_stay_within_their_bound():
    model = models.SmallIntegers()
    for tensor in model.state_dict().values():
        tensor.fill_(2)
    model.bfloat16()(torch.full((5, 7), 4, dtype=torch.bfloat16)).sum().backward()
    assert max(float(weight.grad.max()) for weight in model.parameters()) == 22


def test_resnet50():
    with torch.device("meta"):
        model = models.resnet50(nn.SyncBatchNorm).eval()
        output = model(torch.empty(1, 3, 1000, 1000))
    assert sum(weight.numel() for weight in model.parameters()) == 25_557_032
    assert sum(isinstance(module, nn.SyncBatchNorm) for module in model.modules()) == 53
    assert output.shape == (1, 1000)


def test_the_decoders_cache_gives_what_one_forward_over_all_words_does():
    torch.manual_seed(0)
    model = Decoder().double()
    (words,) = model.batch(torch.Generator().manual_seed(0))
    torch.testing.assert_close(model.generate(words), model(words))
    assert not torch.allclose(model(words)[:, -1], model(words[:, -1:])[:, -1], atol=1e-3)


def test_the_references_muon_is_torchs_but_for_rounding():
    torch.manual_seed(0)
    grad, steps = torch.randn(8, 5), []
    for dtype in (torch.float32, torch.float64):
        weight = torch.nn.Parameter(torch.zeros(8, 5, dtype=dtype))
        weight.grad = grad.to(dtype)
        muon([weight]).step()
        steps.append(weight.detach().double())
    assert 0 < torch.dist(*steps) < 0.03 * steps[1].norm()


def test_the_host_meter_follows_memory_and_not_views():
    earlier = torch.ones(100)
    with HostMeter() as meter:
        kept = torch.ones(1000)
        views = [kept[:10], earlier[:10], earlier.add_(1)]
        torch.ones(500)
        assert (meter.held(), meter.peak(), meter.peak()) == (4000, 6000, 4000)
        del kept
        assert meter.held() == 4000
        views.clear()
        assert meter.held() == 0
        views.append(copy.deepcopy(earlier))
        assert meter.held() == 400
