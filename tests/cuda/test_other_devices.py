"""A device with no kernels gets an error that says which devices have them."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

from tests.support import run_python
from torchmx._backend import backend_of

SERVED = "kernels for the CPU and for NVIDIA GPUs, but none for"

# A vendor's device, whose tensors have shapes and no memory.
ON_A_PLUG_IN = """
import torch, torchmx as mx
torch.utils.backend_registration._setup_privateuseone_for_python_backend("npu")
aten = torch.library.Library("aten", "IMPL")
def empty(size, *strides, dtype=None, **options):
    return torch._C._acc.create_empty_tensor(tuple(size), dtype or torch.float32)
for name in ("empty.memory_format", "empty_strided"):
    aten.impl(name, empty, "PrivateUse1")
for name in ("fill_.Scalar", "zero_", "random_.from", "view", "as_strided"):
    aten.impl(name, lambda tensor, *others, **options: tensor, "PrivateUse1")
aten.impl("_copy_from", lambda source, target, non_blocking=False: target, "PrivateUse1")

table = lambda ids: mx.HashTable(mx.TensorInitializer([1], [2]), 0).to("npu")(ids)
for call in (mx.sample_poisson, mx.unique, table):
    try:
        call(torch.arange(3).to("npu"))
    except NotImplementedError as error:
        print(error)
"""


def test_a_sampler_a_set_and_a_table_name_the_devices_that_are_served():
    assert run_python("-c", ON_A_PLUG_IN).count(f"{SERVED} npu") == 3


@pytest.mark.parametrize("key", ["MPS", "XPU"])
def test_so_does_an_op_that_is_dispatched_to_apples_or_intels_gpu(key):
    keys, ids = torch.DispatchKeySet(getattr(torch.DispatchKey, key)), torch.arange(3)
    with pytest.raises(NotImplementedError, match=SERVED):
        torch.ops.torchmx.hash_table_build.default.redispatch(keys, ids, None, 0)


def test_and_a_kernel_that_a_mutable_table_launches_without_an_op():
    with FakeTensorMode(), pytest.raises(NotImplementedError, match=f"{SERVED} mps"):
        backend_of(torch.empty(1, device="mps"))
