"""A gradient penalty, and a derivative in forward mode.

Shows on 2 ranks: a gradient penalty: mat2 must be a matrix
Shows on 2 ranks: forward mode: You must implement the jvp function
"""

import torch
from _ranks import attempt
from _setup import engine_for, ones
from torch import nn
from torch.autograd import forward_ad


def build():
    return engine_for(nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 2)))


def penalty():
    engine, x = build(), ones(1, 2, requires_grad=True)
    output = engine(x).sum()
    (grad,) = torch.autograd.grad(output, x, create_graph=True)
    engine.backward(output + grad.square().sum())


def forward_mode():
    engine = build()
    with forward_ad.dual_level():
        engine(forward_ad.make_dual(ones(1, 2), ones(1, 2)))


attempt("forward mode", forward_mode)
attempt("a gradient penalty", penalty)
