"""Seeded random calls, in search of those on which torch or NumPy is faster."""

import random

from tests.benchmarks import search_categories, search_elementwise
from tests.benchmarks.workloads.workload import Workload


def workload_of(seed):
    family = search_elementwise if seed % 2 else search_categories
    title, prepare = family.random_case(random.Random(seed))
    return Workload(f"Seed {seed}", title, 1, None, lambda device, scale: (1, prepare()))


def cases(count):
    return [workload_of(seed) for seed in range(count)]
