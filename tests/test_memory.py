"""Memory limits, measured in a new process from the kernel's own accounts."""

import json

import pytest
import torch

from tests.support import run_python
from torchmx import HashTable, TensorInitializer

MEASURE = """
import json, re, torch, torchmx
def megabytes(field):
    return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) / 1024
def extra(call):
    open("/proc/self/clear_refs", "w").write("5")  # Resets the peak.
    before = megabytes("VmRSS")
    call()
    return megabytes("VmHWM") - before
torch.set_num_threads(2)
found = {}
for dtype in (torch.float16, torch.bfloat16, torch.float32):
    data = torch.full((256, 131072), 2.0**-17, dtype=dtype)
    out = torch.zeros(data.shape, dtype=torch.int16)
    torchmx.sample_multinomial(data[:2], get_prob=True)
    found[f"{dtype} one draw"] = extra(lambda: torchmx.sample_multinomial(data, get_prob=True))
    found[f"{dtype} guided"] = extra(lambda: torchmx.sample_multinomial(data, 3000))
    found[f"{dtype} strided"] = extra(lambda: torchmx.sample_multinomial(data.T))
    found[f"{dtype} poisson"] = extra(lambda: torchmx.sample_poisson(data, out=out))
found["copy"] = extra(data.half)
print(json.dumps(found))
"""


def test_samplers_never_copy_the_batch():
    megabytes = json.loads(run_python("-c", MEASURE))
    assert megabytes.pop("copy") > 60
    assert max(megabytes.values()) < 12, megabytes


@pytest.mark.parametrize("size", [100, 2**16, 2**16 + 1, 10**6])
@pytest.mark.parametrize("repeats", [1, 3])
def test_a_table_holds_at_most_48_bytes_an_entry(size, repeats):
    keys = torch.arange(size).repeat(repeats)
    table = HashTable(TensorInitializer(keys, keys), -1)
    held = [*vars(table).values(), *vars(table._entries).values()]
    assert sum(x.untyped_storage().nbytes() for x in held if torch.is_tensor(x)) <= 48 * size
