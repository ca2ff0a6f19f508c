"""Each sweep fails on a copy of the headers in which its bound has been cut."""

import re
import shutil

import pytest

from tests.bounds.sweep import describe, run_sweep
from tests.support import ROOT

pytestmark = pytest.mark.slow

# A constant, the factor that cuts it, and the sweep that must notice.
CONSTANTS = [
    ("UNIFORM_ERROR", 0.9, "uniform"),
    ("LOG2_ERROR", 0.5, "log2"),
    ("EXP2_ERROR", 0.5, "exp2"),
    ("NORMAL_ERROR", 0, "normal"),
    ("NORMAL_ERROR", 0.4, "normal"),
    ("NORMAL_LIMIT", 1.05, "normal"),
    ("LOG_ULPS", 0.8, "double_log"),
    ("EXP_ULPS", 0.4, "float_exp"),
    ("SHORT_SUM_SLACK", 0.1, "short_sum"),
    ("SUM_ERROR", 0.1, "sum"),
    ("SUM_ERROR_PER_RATE", 0, "sum"),
    ("SUM_TERMS", 7 / 9, "sum"),
    ("DROPPED_0", 0, "dropped_terms"),
    ("DROPPED_1", 0.1, "dropped_terms"),
    ("DROPPED_3", 0.1, "dropped_terms"),
    ("ROUNDING_0", 0, "expansion_rounding"),
    ("ROUNDING_1", 0, "expansion_rounding"),
    ("BINOMIAL_SUM_ERROR", 0.1, "binomial_sum"),
    ("BINOMIAL_SUM_ERROR_PER_MEAN", 0, "binomial_sum"),
    ("BINOMIAL_DROPPED_0", 0, "binomial_dropped_terms"),
    ("BINOMIAL_DROPPED_1", 0.1, "binomial_dropped_terms"),
    ("BINOMIAL_DROPPED_3", 0.1, "binomial_dropped_terms"),
    ("BINOMIAL_ROUNDING_0", 0, "binomial_rounding"),
    ("BINOMIAL_ROUNDING_1", 0, "binomial_rounding"),
    ("SQUEEZE_MARGIN", 0.2, "squeeze"),
    ("COMPENSATED_ERROR", 0.1, "compensated_sum"),
    ("LEVEL_WEIGHT_ERROR", 0.5, "weight_at_level"),
    ("ROUGH_ERROR", 0.2, "rough_sum"),
    ("ROUGH_ERROR_PER_LOG", 0.5, "rough_weight"),
    ("ROUGH_FLOOR", 0, "rough_weight"),
    ("FINISH_ERROR", 0.3, "finish"),
    ("CRUDE_LOG2_ERROR", 0.99, "crude_log2"),
    ("LUCKY_LEADS", 1.9, "bar"),
]

# The text of a bound, what replaces it, and the sweep that must notice.
FORMULAS = [
    ("float(categories + 4)", "float(categories / 4 + 4)", "float_margin"),
    ("categories / 32 + 128", "categories / 320 + 128", "double_margin"),
    ("categories / 32 + 128", "categories / 32 + 12", "double_margin"),
    ("0x1p-31f / rest", "0x1p-33f / rest", "finish"),
    ("2 * CRUDE_LOG2_ERROR", "CRUDE_LOG2_ERROR", "bar"),
    ("fabsf(sure) * 0x1p-19f", "fabsf(sure) * 0x1p-24f", "bar"),
    ("12 + 12 * parts.t", "12 + 6 * parts.t", "squeeze"),
    ("8.001f", "7.99f", "best_case"),
]


def assert_fails_with(pattern, replacement, sweep, folder):
    csrc, changes = shutil.copytree(ROOT / "csrc", folder / "csrc"), 0
    for header in csrc.rglob("*.h"):
        text, count = re.subn(pattern, replacement, header.read_text())
        header.write_text(text)
        changes += count
    assert changes == 1
    passed, reports = run_sweep("portable", folder, sweep, csrc)
    assert not passed, describe(reports)
    assert all(x["ratio"] > 1 for x in reports.values())


@pytest.mark.parametrize(("name", "factor", "sweep"), CONSTANTS)
def test_a_cut_constant_is_caught(name, factor, sweep, tmp_path):
    assert_fails_with(rf"\b{name} = ([^,;]+)", rf"{name} = (\1) * {factor}", sweep, tmp_path)


@pytest.mark.parametrize(("old", "new", "sweep"), FORMULAS)
def test_a_cut_formula_is_caught(old, new, sweep, tmp_path):
    assert_fails_with(re.escape(old), new, sweep, tmp_path)
