"""Some of the fused programs in PyTorch, whose compiler also fuses the work around a scan."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import torch
from torch import Tensor
from torch._higher_order_ops.associative_scan import associative_scan

from benchmarks.plain import affine
from benchmarks.programs.fused import EXPERTS


def exp_cumsum(x: Tensor) -> Tensor:
    return x.exp().cumsum(-1)


def count_positive(x: Tensor) -> Tensor:
    return (x > 0).cumsum(0, dtype=torch.int32)


def ray_weights(densities: Tensor, lengths: Tensor) -> Tensor:
    depths = densities * lengths
    return (1 - torch.exp(-depths)) * torch.exp(depths - depths.cumsum(-1))


def spline_knots(logits: Tensor) -> Tensor:
    return 6 * logits.softmax(-1).cumsum(-1) - 3


def expert_slots(experts: Tensor) -> Tensor:
    chosen = (experts[:, None] == torch.arange(EXPERTS, device=experts.device)).int()
    return (chosen.cumsum(0, dtype=torch.int32) * chosen).sum(1, dtype=torch.int32)


def min_gru(gates: Tensor, values: Tensor) -> Tensor:
    update = gates.float().sigmoid()
    pair = 1 - update, update * values.float()
    return associative_scan(affine, pair, 1, combine_mode="pointwise")[1].bfloat16()


PEERS = {
    peer.__name__: peer
    for peer in (exp_cumsum, count_positive, ray_weights, spline_knots, expert_slots, min_gru)
}


def compiled_call(name: str, arrays: list[jax.Array]) -> Callable[[], Any]:
    """A call of that program under `torch.compile`, on the memory of `arrays`."""
    compiled = torch.compile(PEERS[name], fullgraph=True, dynamic=False)
    return partial(compiled, *map(torch.from_dlpack, arrays))
