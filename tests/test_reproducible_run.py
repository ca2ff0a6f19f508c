import pytest

from tests.support import ROOT, run_python


@pytest.mark.slow
def test_the_example_gives_one_curve_every_way_and_torchs_draws_do_not(tmp_path):
    """It resumes within the first pass of 30 steps, and goes on into the second."""
    example, plot = ROOT / "docs/examples/reproducible_run.py", tmp_path / "curves.png"
    printed = run_python(example, "--steps", 36, "--plot", plot, GLOO_SOCKET_IFNAME="lo")
    rows = [line.split()[-2:] for line in printed.splitlines() if line[-4:-2] in ("e-", "e+")]
    losses, differences = ([float(x) for x in column] for column in zip(*rows, strict=True))
    assert len(rows) == 7 and max(differences[:5]) < 1e-4 and differences[6] > 0.1
    assert losses[0] < 3 and plot.exists()  # Guessing would give 3.47.
