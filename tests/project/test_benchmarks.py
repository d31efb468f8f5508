"""The benchmarks still run. Nothing here depends on how long anything takes."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from benchmarks.harness.common import Table
from benchmarks.harness.targets import judge
from benchmarks.harness.workload import RESULT_TOKENS, Workload, count

ROOT = Path(__file__).parents[2]


def test_the_workload_depends_on_its_seed_alone() -> None:
    history = Workload().history(30_000)
    program = "import json, benchmarks.harness.workload as w; print(json.dumps(w.Workload().history(30_000)))"
    assert json.loads(subprocess.check_output([sys.executable, "-c", program], cwd=ROOT)) == history
    assert Workload(seed=1).history(30_000) != history


def test_results_are_distinct_and_of_the_stated_size() -> None:
    workload = Workload()
    bodies = [workload.read()[2].partition("\n")[2] for _ in range(50)]
    assert len(set(bodies)) == len(bodies)
    assert sum(map(count, bodies)) / len(bodies) == pytest.approx(RESULT_TOKENS, rel=0.03)


@pytest.mark.parametrize(("ratio", "met"), [(1.4, True), (1.6, False)])
def test_a_verdict_follows_the_measurement(ratio: float, met: bool) -> None:
    [row] = judge([Table("imports", "", [{"modules": "ebbtide", "ratio": ratio}])]).rows
    assert (row["measured"], row["met"]) == (ratio, met)


def test_a_quick_section_gives_rows_and_verdicts(tmp_path: Path) -> None:
    output = tmp_path / "results.json"
    command = [sys.executable, "-m", "benchmarks", "--quick", "--only", "stalls", "--json", str(output)]
    assert "longest stall" in subprocess.check_output(command, cwd=ROOT, text=True)
    results = json.loads(output.read_text())
    [table] = results["tables"]
    assert all(row.keys() == table["rows"][0].keys() and row["call_ms"] > 0 for row in table["rows"])
    assert {(row["target"], type(row["met"])) for row in results["targets"]} == {(4, bool)}
    assert results["environment"]["hardware"]
