"""Times torchmx beside its peers, in one process, taking turns. Run it on an idle machine."""

import argparse
import platform
import re
import statistics
import time
from pathlib import Path

import torch
from tqdm import tqdm

from tests.benchmarks import (
    embeddings,
    eviction,
    gpu,
    interfaces,
    report,
    search,
    sharded,
    sweeps,
    workloads,
)
from torchmx._backend import cpu

# A turn repeats a call for this long, so that short calls are timed warm and in bulk.
TURN_SECONDS = 0.03


def take_turn(call, wait=None):
    """Seconds a call. On a GPU, calls are queued ten at a time between waits."""
    calls, start = 0, time.perf_counter()
    while not calls or time.perf_counter() - start < TURN_SECONDS:
        for _ in range(10 if wait else 1):
            call()
            calls += 1
        if wait:
            wait()
    return (time.perf_counter() - start) / calls


def time_in_turns(calls, rounds, wait):
    """For each call, its seconds in each round. A first round warms up and is dropped."""
    times = [[take_turn(call, wait) for call in calls.values()] for _ in range(rounds + 1)]
    return dict(zip(calls, zip(*times[1:], strict=True), strict=True))


def measure(workload, rounds, device="cpu", scale=1, show_kernels=False):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    units, calls = workload.prepare(device, scale)
    wait = torch.cuda.synchronize if device == "cuda" else None
    result = report.Result(workload, units, time_in_turns(calls, rounds, wait))
    if show_kernels:
        print(f"{workload.id}, in µs: {gpu.kernel_times(calls['torchmx'])}", flush=True)
    return result


def second_thread_gain(workload, rounds):
    call = workload.prepare("cpu", 1)[1]["torchmx"]

    def on(threads):
        torch.set_num_threads(threads)
        return take_turn(call)

    return statistics.median([on(1) / on(2) for _ in range(3 * rounds)])


def sweep_interfaces(names, rounds):
    torch.set_num_threads(1)
    times = {}
    for name in tqdm(names, "Compiling and timing"):
        for size in (interfaces.SMALL, interfaces.LARGE):
            torch.manual_seed(0)
            calls = interfaces.calls_of(interfaces.CASES[name](size))
            times[name, size] = time_in_turns(calls, rounds, None)
    return interfaces.table(times)


def machine():
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = names[0] if names else platform.machine()
    return f"{processor}, {cpu.SIMD}, torch {torch.__version__}, Python {platform.python_version()}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help="ids or their first letters, such as P or M1")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--chart", type=Path, default=Path("build/benchmark.png"))
    parser.add_argument("--sweeps", action="store_true", help="other dtypes, widths and sizes")
    parser.add_argument("--interfaces", action="store_true", help="each op in each of three ways")
    parser.add_argument("--search", type=int, metavar="N", help="the worst of N random inputs")
    parser.add_argument("--sharded", action="store_true", help="a table on one rank and on two")
    parser.add_argument("--eviction", action="store_true", help="a HashEmbedding's, by its size")
    parser.add_argument("--embeddings", action="store_true", help="collections, shards and deltas")
    parser.add_argument("--gpu", action="store_true", help="the GPU's rows, with check=False")
    parser.add_argument("--rehearse", action="store_true", help="with --gpu: small, on the CPU")
    parser.add_argument("--kernels", action="store_true", help="with --gpu: each kernel's time")
    arguments = parser.parse_args()
    for name, part in {"sharded": sharded, "eviction": eviction, "embeddings": embeddings}.items():
        if getattr(arguments, name):
            print(machine(), part.report(), sep="\n\n")
            return

    if arguments.interfaces:
        names = [name for name in interfaces.CASES if name.startswith(tuple(arguments.rows) or "")]
        print(machine(), sweep_interfaces(names, arguments.rounds), sep="\n\n")
        return

    if arguments.search:
        results = [measure(w, 2) for w in tqdm(search.cases(arguments.search), "Searching")]
        results.sort(key=lambda result: result.lead)
        losses = sum(result.lead < 1 for result in results)
        median = statistics.median(result.lead for result in results)
        print(machine(), report.brief_table(results[: losses + 15]), sep="\n\n")
        print(
            f"\nA rival is faster on {losses} of {len(results)}. The median ratio is {median:.3g}."
        )
        return

    def chosen(candidates):
        return [w for w in candidates if w.id.startswith(tuple(arguments.rows) or "")]

    if arguments.gpu:
        rows = chosen(gpu.other_rows() if arguments.sweeps else gpu.rows(arguments.rehearse))
    else:
        rows = chosen(sweeps.sweeps() if arguments.sweeps else workloads.CPU)
    if not rows:
        parser.error(f"no row's id starts with any of {arguments.rows}")
    if arguments.gpu:
        device, scale = ("cpu", 1) if arguments.rehearse else ("cuda", 16)
        options = (arguments.rounds, device, scale, arguments.kernels)
        results = [measure(w, *options) for w in tqdm(rows, device)]
        name = "A rehearsal on the CPU" if arguments.rehearse else torch.cuda.get_device_name()
        print(f"{name}, torch {torch.__version__}", report.table(results), sep="\n\n")
        return
    results = [measure(w, arguments.rounds) for w in tqdm(rows, "One thread")]
    if arguments.sweeps:
        print(machine(), report.brief_table(results), sep="\n\n")
        return
    gains = {
        w: second_thread_gain(w, arguments.rounds)
        for w in tqdm(chosen(workloads.THREADED), "Two threads")
    }
    print(machine(), report.table(results), report.thread_table(gains), sep="\n\n")
    report.chart(results, machine(), arguments.chart)
    for_users = arguments.chart.with_suffix(".md")
    for_users.write_text(report.table_for_users(results) + "\n", encoding="utf-8")
    print(f"\nFor the manual: {arguments.chart} and {for_users}")


if __name__ == "__main__":
    main()
