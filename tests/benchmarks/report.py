"""The benchmark's tables, in Markdown, and its chart."""

import statistics
from dataclasses import dataclass

from matplotlib.figure import Figure

from tests.benchmarks.workloads.workload import Workload


@dataclass
class Result:
    workload: Workload
    units: int
    # Seconds in each round, by name: ours, the peer, then other rivals and limits.
    times: dict

    @property
    def peer(self):
        return list(self.times)[1]

    @property
    def quartiles(self):
        """Of the peer's time over ours, round by round."""
        pairs = zip(self.times[self.peer], self.times["torchmx"], strict=True)
        return statistics.quantiles([peer / ours for peer, ours in pairs], method="inclusive")

    def shown(self, name):
        return shown(statistics.median(self.times[name]) / self.units)


def shown(seconds):
    value = seconds * 1e9
    for unit in ("ns", "µs", "ms", "s"):
        if value < 999.5 or unit == "s":
            return f"{value:.3g} {unit}"
        value /= 1000


def markdown(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def row_of(result):
    workload, (low, ratio, high) = result.workload, result.quartiles
    goal = "" if workload.floor is None else f"{workload.floor:g} / {workload.aim:g}"
    missed = " **under the floor**" if ratio < (workload.floor or 0) else ""
    return [
        workload.id,
        workload.title,
        result.shown("torchmx"),
        f"{result.peer} {result.shown(result.peer)}",
        f"**{ratio:.3g}** ({low:.3g} to {high:.3g}){missed}",
        goal,
        "; ".join(f"{name} {result.shown(name)}" for name in list(result.times)[2:]),
    ]


def table(results):
    header = ["Id", "Work", "torchmx", "Peer", "Ratio (quartiles)", "Floor / aim", "Others"]
    return markdown(header, map(row_of, results))


def table_for_users(results):
    """For the manual: no floors, and of the other contenders only the fastest."""

    def row(result):
        limits = [name for name in result.times if name.startswith("limit: ")]
        rivals = [name for name in list(result.times)[1:] if name not in limits]
        best = min(rivals, key=lambda name: statistics.median(result.times[name]))
        return [
            result.workload.id,
            result.workload.title,
            result.shown("torchmx"),
            f"{result.peer} {result.shown(result.peer)}",
            f"**{result.quartiles[1]:.3g}**",
            "" if best == result.peer else f"{best} {result.shown(best)}",
            "".join(f"{name.removeprefix('limit: ')} {result.shown(name)}" for name in limits),
        ]

    header = [
        "Id",
        "Work",
        "torchmx",
        "The usual way",
        "Times faster",
        "Strongest other rival",
        "Limit",
    ]
    return markdown(header, map(row, results))


def brief_table(results):
    rows = [
        [r.workload.id, r.workload.title, r.shown("torchmx"), f"{r.quartiles[1]:.3g}"]
        for r in results
    ]
    return markdown(["Id", "Work", "torchmx", "Ratio"], rows)


def thread_table(gains):
    rows = [[w.id, w.title, f"{gain:.2f}"] for w, gain in gains.items()]
    return markdown(["Id", "Work", "Two threads over one"], rows)


# The README's rows: the job, and what it is compared with.
HEADLINES = {
    "C2": ("Top-p sampling of tokens", "sort and torch.multinomial"),
    "M1": ("A draw from each row of weights", "torch.multinomial"),
    "L1": ("Log-probabilities and entropy of tokens", "log_softmax"),
    "P2": ("Poisson noise", "torch.poisson"),
    "T5": ("Words to ids", "a Python dict"),
    "G2": ("Gamma draws", "torch.distributions"),
    "T3": ("Lookups among 10 million ids", "pandas"),
    "D2": ("Fitting a negative binomial", "torch.distributions"),
}


def chart(ratios, machine, path):
    """Of the headlines among `ratios`, which are by id."""
    shown = sorted(((ratios[name], *row) for name, row in HEADLINES.items() if name in ratios))
    figure = Figure(figsize=(8, 0.8 + 0.33 * len(shown)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh([job for _, job, _ in shown], [ratio for ratio, *_ in shown], color="#2a7ab0")
    axes.bar_label(bars, [f"{ratio:.0f}x  {peer}" for ratio, _, peer in shown], padding=4)
    axes.set(xticks=[], xlim=(0, 1.8 * max([1, *(ratio for ratio, *_ in shown)])))
    axes.set_xlabel(machine, fontsize=8, color="gray")
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle("Times as fast as the usual way, on one CPU thread", fontweight="bold")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
