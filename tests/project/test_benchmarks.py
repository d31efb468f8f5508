"""The benchmarks still run. Nothing here depends on how long anything takes."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from benchmarks.harness import sections
from benchmarks.harness.common import Table
from benchmarks.harness.targets import judge
from benchmarks.harness.workload import RESULT_TOKENS, Workload, count

from support.corpus import write_corpus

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


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus"))


@pytest.mark.parametrize("section", sections.DEFAULT + sections.OPTIONAL)
def test_every_section_runs_and_gives_rows(section, corpus, tmp_path):
    output = tmp_path / "results.json"
    command = [sys.executable, "-m", "benchmarks", "--quick", "--only", section, "--json", output]
    command += ["--corpus", corpus] if section in sections.ON_CORPUS else []
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    results = json.loads(output.read_text())
    assert results["tables"] and all(
        table["rows"] and table["name"] in done.stdout for table in results["tables"]
    )
    assert all(isinstance(row["met"], bool) for row in results["targets"])
