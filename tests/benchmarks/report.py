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

    def quartiles_of(self, rival):
        """Of its time over ours, round by round."""
        pairs = zip(self.times[rival], self.times["torchmx"], strict=True)
        return statistics.quantiles([own / ours for own, ours in pairs], method="inclusive")

    @property
    def quartiles(self):
        return self.quartiles_of(self.peer)

    @property
    def strongest(self):
        """The fastest of the peer and the other rivals."""
        rivals = [name for name in list(self.times)[1:] if not name.startswith("limit: ")]
        return min(rivals, key=lambda name: statistics.median(self.times[name]))

    @property
    def lead(self):
        """The strongest rival's time over ours."""
        return self.quartiles_of(self.strongest)[1]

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
        peer, best = result.peer, result.strongest
        return [
            result.workload.id,
            result.workload.title,
            result.shown("torchmx"),
            f"{peer} {result.shown(peer)}",
            f"**{result.quartiles[1]:.3g}**",
            *(
                ("", "")
                if best == peer
                else (f"{best} {result.shown(best)}", f"**{result.lead:.3g}**")
            ),
        ]

    header = ["Id", "Work", "torchmx", "The usual way", "Times faster"]
    return markdown([*header, "A stronger rival", "Times faster"], map(row, results))


def brief_table(results):
    rows = [
        [r.workload.id, r.workload.title, r.shown("torchmx"), r.strongest, f"{r.lead:.3g}"]
        for r in results
    ]
    return markdown(["Id", "Work", "torchmx", "Strongest rival", "Ratio"], rows)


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
    "K1": ("Dropout, forward and backward", "torch.nn.functional"),
    "T3": ("Lookups among 10 million ids", "pandas"),
    "D2": ("Fitting a negative binomial", "torch.distributions"),
}


def chart(results, machine, path):
    """Of the headlines among them: a bar for the usual way, and one for the strongest rival."""
    shown = sorted((r for r in results if r.workload.id in HEADLINES), key=lambda r: r.quartiles[1])
    jobs, usual = ([HEADLINES[r.workload.id][i] for r in shown] for i in (0, 1))
    strongest = [
        x if r.strongest == r.peer else r.strongest for r, x in zip(shown, usual, strict=True)
    ]
    series = [
        ("the usual way", "#2a7ab0", 0.2, [r.quartiles[1] for r in shown], usual),
        ("the strongest rival", "#e08a2e", -0.2, [r.lead for r in shown], strongest),
    ]
    figure = Figure(figsize=(8, 0.9 + 0.46 * len(shown)), layout="constrained")
    axes = figure.subplots()
    for label, color, shift, ratios, names in series:
        places = [i + shift for i in range(len(shown))]
        bars = axes.barh(places, ratios, 0.38, color=color, label=label)
        texts = [
            f"{x:.{0 if x >= 10 else 1}f}x  {name}" for x, name in zip(ratios, names, strict=True)
        ]
        axes.bar_label(bars, texts, padding=4, fontsize=9)
    axes.set_yticks(range(len(shown)), jobs)
    axes.set(xticks=[], xlim=(0, 1.7 * max([1, *series[0][3]])))
    axes.legend(title="Beside", loc="lower right", frameon=False)
    axes.set_xlabel(machine, fontsize=8, color="gray")
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle("Times as fast, on one CPU thread", fontweight="bold")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
