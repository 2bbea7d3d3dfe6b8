"""`cute-bench epilogues`, on small cases."""

import pytest

from cute_kernels.bench import timing
from cute_kernels.bench.cli import main
from cute_kernels.bench.commands import epilogues
from cute_kernels.bench.suites import epilogues as suite
from cute_kernels.bench.suites.cases import Case
from cute_kernels.sim import simulate


@pytest.mark.slow
@pytest.mark.simulated
def test_each_call_is_checked_before_it_is_timed(clock, monkeypatch, capsys):
    monkeypatch.setattr(timing, "CudaClock", lambda: clock)
    monkeypatch.setattr(timing, "GRAPH_CALLS", 1)
    work = suite.EpilogueWork.of(Case("small", m=16, n=64, k=64), "cpu")

    def peer(factor):
        return lambda: suite.unfused(work.x.a @ work.x.b, factor * work.scale, work.residual)

    with simulate("sm_90a"):
        assert epilogues.compare(work, {"right": peer(1), "off": peer(2)})
    out = capsys.readouterr().out
    assert all(name in out for name in suite.ROWS) and "FAILED" not in out
    assert "all three, right" in out and "No time for off: ValueError: its output d is wrong" in out


def test_a_case_that_it_cannot_take_is_refused(capsys):
    assert main(["epilogues", "--shape", "64x64x64", "--bias"]) == 2
    assert "with no other option" in capsys.readouterr().err
