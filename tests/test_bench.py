"""The parts of the benchmarks' method that need no GPU."""

import jax.numpy as jnp
import pytest

from bench import floors, runner, timer, turns
from bench.jobs import job


@pytest.mark.parametrize(
    ("longest_wait", "slow_probes", "probes"), [(1e9, 0, 1), (1e9, 2, 3), (-1, 2, 0)]
)
def test_a_turn_waits_for_a_busy_card(monkeypatch, longest_wait, slow_probes, probes):
    busy, idle = [1e-4, 2e-3, 1e-4], [1e-4] * 3
    answers = [*[busy] * slow_probes, idle, idle]
    before = len(answers)
    monkeypatch.setattr(turns, "_LONGEST_WAIT_SECONDS", longest_wait)
    monkeypatch.setattr(turns.timeit, "repeat", lambda *_, **__: answers.pop(0))
    turns.drain(lambda: None)
    assert before - len(answers) == probes


def test_wall_time_calls_its_function_after_a_warm_up():
    calls = []
    timer.wall_time(lambda x: calls.append(x) or -x, jnp.ones(1), seconds=0)
    assert len(calls) == 4


def test_wall_times_do_not_share_the_card_with_other_workers(monkeypatch, tmp_path):
    jobs = [job(process, dict, process=process) for process in ("wall", "jax", "torch")]
    phases = []

    def results(jobs, workers):
        phases.append([x.process for x in jobs.values()])
        return [(place, {"row": {}}) for place in jobs]

    monkeypatch.setattr(runner, "_FINISHED", tmp_path / "finished.jsonl")
    monkeypatch.setattr(runner, "_jobs", lambda name: jobs)
    monkeypatch.setattr(runner, "_results", results)
    assert runner.run(["any"], workers=1, only=".", resumes=False)
    assert phases == [["jax", "torch"], ["wall"]]


def test_floors():
    ceilings = {"copy": 2.0, "matmul": 500.0}
    copy, product = floors.Work(4e9), floors.Work(2e9, 2e12)
    assert floors.floor([copy, product], "forward", ceilings) == pytest.approx(2 + 4)
    assert floors.floor([copy, product], "training", ceilings) == pytest.approx(4 + 14)
