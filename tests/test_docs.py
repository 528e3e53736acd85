import itertools
import re
from pathlib import Path

from tests.toys import THINKER

ROOT = Path(__file__).parent.parent


def test_the_examples_of_a_drafter_and_a_policy_run():
    page, names = (ROOT / "docs/extending.md").read_text(), {"target": THINKER}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    response = names["response"]
    assert (response.provenance.draft_checkpoint, response.settings["policy"]) == (
        "echo",
        "RestAfterMiss",
    )
    assert response.counts["pauses"] > 3
    for before, after in itertools.pairwise(response.cycles):
        assert (after.depth == 0) == (before.proposed > before.accepted)


def test_ci_runs_the_readmes_test_command():
    [command] = [
        line for line in (ROOT / "README.md").read_text().splitlines() if "bin/pytest" in line
    ]
    assert command in (ROOT / ".ci/run").read_text().splitlines()
