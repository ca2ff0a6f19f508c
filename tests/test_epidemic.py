import re

import pytest
import scipy.optimize

from tests.support import ROOT, run_python

pytestmark = pytest.mark.slow


def test_the_three_ways_agree_and_the_epidemic_has_the_size_that_theory_gives():
    output = run_python(ROOT / "docs/examples/epidemic.py", "--chains", "1000")
    assert "gave equal counts in every chain" in output
    means = [int(x.replace(",", "")) for x in re.findall(r"(?m) ([\d,]+)$", output)]
    # The final size z solves 1 - z = exp(-3 z). A few chains die out at once, and daily steps
    # overshoot a little.
    share = scipy.optimize.brentq(lambda z: 1 - z - 2.718281828 ** (-3 * z), 0.5, 1)
    assert means == [pytest.approx(100_000 * share, rel=0.015)] * 5
