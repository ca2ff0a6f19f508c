"""The benchmark's rows for a GPU, and where their time goes."""

import collections
import re
import time
from dataclasses import replace

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

import torchmx
from tests.benchmarks import sweeps
from tests.benchmarks.workloads import BY_ID
from tests.benchmarks.workloads.categories import (
    by_softmax,
    by_sort,
    by_topk,
    from_logits,
    multinomial,
    scoring,
    usual_logits,
)
from tests.benchmarks.workloads.tables import lookup, random_keys, table_of
from tests.benchmarks.workloads.workload import Workload


def rows(rehearsal):
    """Batches are 16 times those named, but for the single rows."""
    return [
        *(replace(BY_ID[name], floor=1.5, aim=4) for name in ("P1", "P2", "P3", "G2", "G4")),
        *(replace(BY_ID[name], floor=3, aim=10) for name in ("M1", "M2", "C1", "L1")),
        replace(BY_ID["C2"], floor=8, aim=25),
        Workload("M6", "Multinomial, 1 x 128,256", 3, 10, multinomial(1, 128256, 1, scaled=False)),
        Workload(
            "C6",
            "Logits, 1 x 128,256",
            3,
            10,
            from_logits("softmax, multinomial", by_softmax, 1, scaled=False),
        ),
        Workload(
            "T8",
            "Lookup in 1e8 keys; the floor is 0.233 ns a key and the aim 0.067 ns",
            None,
            None,
            lookup(10**4 if rehearsal else 10**8),
        ),
    ]


def pair(make, ours, peer):
    """Times are for a call."""

    def prepare(device, scale):
        with torch.device(device):
            data = make()
        return 1, {"torchmx": lambda: ours(data), "torch": lambda: peer(data)}

    return prepare


def categorical(make, peer=by_softmax, check=False, **options):
    return pair(make, lambda x: torchmx.sample_categorical(x, check=check, **options), peer)


def weighted(batch, width, draws=1, replacement=True):
    return pair(
        lambda: usual_logits(batch, width).softmax(-1),
        lambda x: torchmx.multinomial(x, draws, replacement, check=False),
        lambda x: torch.multinomial(x, draws, replacement),
    )


def logit_rows():
    filters = {
        "": (by_softmax, {}),
        ", top_k=50": (by_topk, {"top_k": 50}),
        ", top_p=0.9": (by_sort, {"top_p": 0.9}),
        ", greedy": (sweeps.max_index, {"temperature": 0}),
    }
    for size in ((1, 128256), (32, 128256), (4096, 1000), (65536, 100), (65536, 18), (8, 4)):
        for name, (peer, options) in filters.items():
            if size[1] > 50 or "top_k" not in options:
                make = lambda size=size: usual_logits(*size)  # noqa: E731
                yield f"Logits, {size[0]:,} x {size[1]:,}{name}", categorical(make, peer, **options)
    for name, (peer, options) in filters.items():
        make = lambda: usual_logits(512, 128256).bfloat16()  # noqa: E731
        yield f"Logits, 512 x 128,256 bfloat16{name}", categorical(make, peer, **options)
        make = lambda: torch.zeros(32, 128256)  # noqa: E731
        yield f"Logits, 32 x 128,256 all equal{name}", categorical(make, peer, **options)
    yield "Logits, 1 x 128,256, checked", categorical(lambda: usual_logits(1, 128256), check=True)


def score_rows():
    for size in ((1, 128256), (512, 128256), (4096, 1000), (65536, 18)):
        title = f"{size[0]:,} x {size[1]:,}"
        yield (
            f"Log-softmax, {title}",
            pair(
                lambda size=size: usual_logits(*size),
                lambda x: torchmx.categorical_log_softmax(x, check=False),
                lambda x: x.log_softmax(-1),
            ),
        )
        yield f"Log-prob and entropy, {title}", unscaled(scoring(False, *size))
        yield f"The same with the backward pass, {title}", unscaled(scoring(True, *size))


def weight_rows():
    for size in ((1, 8), (65536, 100), (4096, 1000), (1, 10**7)):
        yield f"Multinomial, {size[0]:,} x {size[1]:,}", weighted(*size)
    for batch, width, draws in ((65536, 18, 4), (64, 10**5, 100), (1, 10**6, 10**6)):
        title = f"{batch:,} x {width:,}, {draws:,} draws without replacement"
        yield title, weighted(batch, width, draws, False)


def table_rows():
    for size in (10**4, 10**6):
        yield f"Lookup in {size:,} keys, beside searchsorted", lookup(size)
    yield (
        "Building 1e7 keys, beside sorting them",
        pair(lambda: random_keys(10**7, None), lambda x: table_of(x, x), torch.sort),
    )


def unscaled(prepare):
    return lambda device, scale: prepare(device, 1)


def other_rows():
    """With no floor but to be no slower than torch."""
    scaled = ("P4", "P5", "X1", "X2", "G1", "G3", "G5", "D1", "D2", "M3", "C3", "C4", "C5")
    single = ("M4", "S2", "S3", "N2", "N3", "U1", "U2", "U3", "E1")
    return [
        *(replace(BY_ID[name], floor=1, aim=4) for name in scaled),
        *(replace(BY_ID[x], floor=1, aim=4, prepare=unscaled(BY_ID[x].prepare)) for x in single),
        *(
            Workload(f"{letter}-{number:02}", title, 1, 4, prepare)
            for letter, group in zip(
                "CLMT", (logit_rows, score_rows, weight_rows, table_rows), strict=True
            )
            for number, (title, prepare) in enumerate(group(), 1)
        ),
    ]


def kernel_times(call, calls=5):
    """Microseconds a call: on the host, and in each kernel, in order of launch."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    times = collections.Counter(host=(time.perf_counter() - start) * 1e6 / calls)
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        for _ in range(calls):
            call()
        torch.cuda.synchronize()
    for event in trace.events():
        if event.device_type == DeviceType.CUDA:
            name = re.split("[<(]", event.name.replace("(anonymous namespace)", ""))[0]
            times[name.rpartition("::")[2].strip()] += event.device_time / calls
    return ", ".join(f"{name} {spent:.1f}" for name, spent in times.items())
