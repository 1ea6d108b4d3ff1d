import math
from collections import defaultdict

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize
from scipy.stats import entropy as shannon

from alma_lightning.uncertainty import MEASURES, credal, entropy, variance
from alma_lightning.uncertainty.audit import audit
from alma_lightning.uncertainty.evidential import dempster, evidential
from tests.support import refusal, succeeds

TWO_MEMBERS = torch.tensor([[[1.0, 0.0]], [[0.5, 0.5]]], dtype=torch.float64)


@pytest.mark.parametrize(
    ("measure", "expected"), [(entropy, (0.5, 0.811278 - 0.5)), (variance, (0.25, 0.125)), (credal, (0, 1))]
)
def test_hand_worked_values(measure, expected):
    assert tuple(map(float, measure(TWO_MEMBERS))) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("name", MEASURES)
@given(st.integers(0, 10**6), st.integers(1, 6), st.integers(2, 6), st.sampled_from([1, 1000]))
def test_finite_not_negative_and_no_eu_when_members_agree(name, seed, members, classes, sharpness):
    torch.manual_seed(seed)
    probabilities = (sharpness * torch.randn(members, 8, classes)).double().softmax(-1)
    assert all(part.isfinite().all() and (part >= 0).all() for part in MEASURES[name](probabilities))
    assert MEASURES[name](probabilities[:1].expand(3, -1, -1)).epistemic.max() < 1e-9


def test_upper_entropy_against_scipy():
    members = (2 * torch.randn(5, 10, 4)).double().softmax(-1)
    for case, upper in zip(members.transpose(0, 1).numpy(), sum(credal(members)), strict=True):
        simplex = {"bounds": [(0, 1)] * 5, "constraints": {"type": "eq", "fun": lambda w: w.sum() - 1}, "tol": 1e-12}
        best = minimize(lambda weights, case=case: -shannon(weights @ case, base=2), np.full(5, 0.2), **simplex)
        assert upper == pytest.approx(-best.fun, abs=1e-4)


def test_dempster_against_the_whole_power_set():
    support, labels, frame = torch.rand(1, 7).double() * 0.8, torch.randint(4, (1, 7)), frozenset(range(4))
    masses = {frame: 1.0}
    for weight, label in zip(support[0].tolist(), labels[0].tolist(), strict=True):
        joined = defaultdict(float)
        for focus, mass in masses.items():
            joined[focus & {label}] += mass * weight
            joined[focus] += mass * (1 - weight)
        conflict = joined.pop(frozenset(), 0)
        masses = {focus: mass / (1 - conflict) for focus, mass in joined.items()}
    singles, rest = dempster(support, labels, 4)
    assert singles[0].tolist() == pytest.approx([masses.get(frozenset({k}), 0) for k in range(4)])
    betp = [sum(mass / len(focus) for focus, mass in masses.items() if k in focus) for k in range(4)]
    discord = -sum(masses.get(frozenset({k}), 0) * math.log2(betp[k]) for k in range(4))
    assert tuple(map(float, evidential(singles, rest))) == pytest.approx((discord, 2 * masses[frame]))


def test_audit_finds_what_wimmer_found_for_entropy():
    assert [finding.axiom for finding in audit(entropy) if finding.counterexample] == ["A2", "A5"]


def test_audit_of_a_users_measure(tmp_path):
    (tmp_path / "my_measure.py").write_text("def odd(members):\n    return -members[0, :, 0], members[0, :, 1]\n")
    lines = succeeds("audit", "--measure", "my_measure.odd").out.splitlines()
    assert "A0  VIOLATED" in lines[1] and "AU -" in lines[2]
    assert "no violation found" in succeeds("audit", "--measure", "variance").out
    assert "no function" in refusal("audit", "--measure", "my_measure.even")
