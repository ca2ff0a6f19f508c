"""The benchmark's rows. Each makes its inputs and returns the calls to time, ours first."""

from tests.benchmarks.workloads import categories, elementwise, tables, training
from tests.benchmarks.workloads.workload import Workload

ORDER = "PGRDXKMCLNTUEFIS"
CPU = sorted(
    [*elementwise.ROWS, *categories.ROWS, *tables.ROWS, *training.ROWS],
    key=lambda w: (ORDER.index(w.id[0]), w.id),
)
LONG_ROW = Workload(
    "M5", "Multinomial, 1 x 1e7, one draw", None, None, categories.multinomial(1, 10**7, 1)
)
BY_ID = {workload.id: workload for workload in CPU}
THREADED = [*(BY_ID[name] for name in ("P2", "G2", "M4", "L1", "T2", "U1", "E3", "K1")), LONG_ROW]
