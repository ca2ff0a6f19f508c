"""Times torchmx beside its peers, in one process, taking turns. Run it on an idle machine."""

import argparse
import platform
import re
import statistics
import time
from pathlib import Path

import torch
from tqdm import tqdm

from tests.benchmarks import report, workloads
from torchmx._backend import cpu

# A turn repeats a call for this long, so that short calls are timed warm and in bulk.
TURN_SECONDS = 0.03


def take_turn(call, wait):
    calls, start = 0, time.perf_counter()
    while not calls or time.perf_counter() - start < TURN_SECONDS:
        call()
        calls += 1
    wait()
    return (time.perf_counter() - start) / calls


def time_in_turns(calls, rounds, wait=lambda: None):
    """For each call, its seconds in each round. A first round warms up and is dropped."""
    times = [[take_turn(call, wait) for call in calls.values()] for _ in range(rounds + 1)]
    return dict(zip(calls, zip(*times[1:], strict=True), strict=True))


def measure(workload, rounds):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    units, calls = workload.prepare("cpu", 1)
    return report.Result(workload, units, time_in_turns(calls, rounds))


def second_thread_gain(workload, rounds):
    call = workload.prepare("cpu", 1)[1]["torchmx"]

    def on(threads):
        torch.set_num_threads(threads)
        return take_turn(call, lambda: None)

    return statistics.median([on(1) / on(2) for _ in range(3 * rounds)])


def machine():
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = names[0] if names else platform.machine()
    return f"{processor}, {cpu.SIMD}, torch {torch.__version__}, Python {platform.python_version()}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help="ids or their first letters, such as P or M1")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--chart", type=Path, default=Path("build/benchmark.png"))
    arguments = parser.parse_args()

    def chosen(candidates):
        return [w for w in candidates if w.id.startswith(tuple(arguments.rows) or "")]

    results = [measure(w, arguments.rounds) for w in tqdm(chosen(workloads.CPU), "One thread")]
    if not results:
        parser.error(f"no row's id starts with any of {arguments.rows}")
    gains = {
        w: second_thread_gain(w, arguments.rounds)
        for w in tqdm(chosen(workloads.THREADED), "Two threads")
    }
    print(machine(), report.table(results), report.thread_table(gains), sep="\n\n")
    report.chart(results, f"One thread: {machine()}", arguments.chart)
    print(f"\nChart: {arguments.chart}")


if __name__ == "__main__":
    main()
