"""Filling `out=` with an elementwise sampler. Of a DTensor, each rank draws its own part."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchmx._arguments.keys import key_for
from torchmx._ops.elementwise.parameters import Parameters
from torchmx._ops.elementwise.sampler import Sampler
from torchmx._ops.out import check_out, deliver
from torchmx._ops.schema import as_tensor
from torchmx._ops.shards import LocalRows, is_sharded


def fill(
    sampler: Sampler,
    parameters: Parameters,
    shape: Sequence[int],
    dtype: torch.dtype,
    key: Tensor | None,
    generator: torch.Generator | None,
    check: bool,
    out: Tensor,
) -> Tensor:
    call = sampler.call
    if is_sharded(out) and not sampler.row_dims:
        # Draws are numbered as the result's elements are, so all of `out` can count as the batch.
        tensors = [as_tensor(x, out.device) for x in parameters]
        check_out(call, out, (*sampler.batch_shape(tensors, key), *shape), dtype, out.device)
        rows = LocalRows(call, out, out.dim())
        aligned = [x[(..., *[None] * len(shape))] if x.dim() else x for x in tensors]
        local = [rows.of_broadcast(x).expand(rows.sizes) for x in aligned]
        draws = rows.run(sampler.draw, local, rows.key("out", key, generator), (), dtype, check)
    else:
        if not out.is_cpu and not any(isinstance(x, Tensor) for x in parameters):
            key, generator = key_for(call, out.device, key, generator), None
        draws = sampler.sample(parameters, shape, dtype, key, generator, check, out)
    return out if draws is out else deliver(call, [draws], [out])[0]
