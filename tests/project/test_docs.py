"""Checks the manual's links, paths, sample files and worked examples against the code."""

import ast
import itertools
import re
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest

from meridian_jax import SpeculationConfig, read_prompts
from meridian_jax.measuring import read_trace, report
from meridian_jax.measuring.traces.files import read_lines
from meridian_jax.scheduler import Adaptive, BatchCosts, Observation, Outcome, Phase, load_config
from meridian_jax.scheduler.costs.linear_model import expected_tokens
from pallas_kernels import acceptance_rules
from tests.support.toys import ROOT, examples

PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("studies/**/*.md")])
PACKAGES = ROOT / "meridian_jax", ROOT / "pallas_kernels"
# A path starts with a top-level folder, ends like a source file, or is a folder in backticks.
PATH = re.compile(
    r"""(?<![\w./~-])(
        (?:\.ci|benchmarks|colab|docs|meridian_jax|pallas_kernels|studies|tests)/[\w./-]*
        | [\w./-]*\w\.(?:py|md|cc|h|ipynb)\b
        | (?<=`)[\w/]+/(?=`)
    )""",
    re.VERBOSE,
)
USERS_FILES = {"FILE.py", "mine.py", "checkpoints/"}  # These are not in the repository.


def missing_paths(text, folders):
    """Returns the paths in `text` that exist under none of `folders`."""
    paths = {path.rstrip(".") for path in PATH.findall(text)} - USERS_FILES
    return sorted(path for path in paths if not any((one / path).exists() for one in folders))


def docstrings(path):
    kinds = ast.Module, ast.ClassDef, ast.FunctionDef
    nodes = (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, kinds))
    return "\n".join(ast.get_docstring(node) or "" for node in nodes)


def table_cells(page, label):
    """Returns the cells after `label` in a table's line of numbers."""
    [line] = re.findall(rf"(?m)^\| {re.escape(label)} \|([-\d.*| ]+)\|$", (ROOT / page).read_text())
    return line.split("|")


def table_numbers(page, label):
    return [float(cell.strip("* ")) for cell in table_cells(page, label)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]


def test_the_search_for_paths_finds_each_kind():
    text = "See docs/no.md, `no/` and no.py. Also tests/no/. But docs/formats.md. And `a / b`."
    assert missing_paths(text, [ROOT]) == ["docs/no.md", "no.py", "no/", "tests/no/"]


@pytest.mark.parametrize("page", ["README.md", "docs/contributing.md"])
def test_every_path_that_a_page_names_exists(page):
    text = re.sub(r"\]\([^)]*\)", "]", (ROOT / page).read_text())  # Links have their own test.
    assert missing_paths(text, [ROOT]) == []


def test_every_path_that_a_docstring_names_exists():
    """A path may be relative to any folder from the module's own up to the repository's root."""
    missing = {}
    for path in (path for package in PACKAGES for path in package.rglob("*.py")):
        module = path.relative_to(ROOT)
        if found := missing_paths(docstrings(path), [ROOT / up for up in module.parents]):
            missing[module.as_posix()] = found
    assert missing == {}


def test_the_adaptive_policy_gives_the_worked_examples_numbers():
    page, depths = "docs/concepts/adaptive.md", np.arange(6)
    costs = BatchCosts(
        depths=range(6),
        draft_us=[(10_000 * depths).tolist()],
        verify_us=[(100_000 + 5_000 * depths).tolist()],
    )
    policy = Adaptive(SpeculationConfig().with_depth(5), costs, deterministic=False)
    seen = Observation(jnp.int32([Phase.OUTPUT]), jnp.zeros(1), jnp.ones(1, jnp.int32))
    state, time = policy.init(1), sum(costs.at(1)) / 100_000
    assert table_numbers(page, "c(k)") == pytest.approx(time.tolist(), abs=1e-3)

    for cycle in ("First cycle", "Second cycle"):
        rates, rho = policy.rates(state, seen)[0], (state.mean_tokens / state.mean_time)[0]
        tokens, depth = expected_tokens(rates), policy.decide(state, seen).depth
        assert table_numbers(page, f"{cycle}: E(k)") == pytest.approx(tokens.tolist(), abs=1e-3)
        scores = f"{cycle}: E(k) - rho c(k)"
        assert table_numbers(page, scores) == pytest.approx(
            (tokens - rho * time).tolist(), abs=1e-3
        )
        in_bold = [k for k, cell in enumerate(table_cells(page, scores)) if "**" in cell]
        assert in_bold == depth.tolist()
        state = policy.update(state, Outcome(depth, depth, seen, jnp.full((1, 5), jnp.nan)))

    stated = re.findall(r"(?m)^(?:a_1|a_2|rho) = .* = ([\d.]+)$", examples(page, "text"))
    assert stated == [f"{value:.3f}" for value in (rates[0], rates[1], rho)]


@pytest.mark.parametrize("rule", ["rejection", "block"])
def test_the_rules_give_the_worked_examples_numbers(rule):
    pairs = jnp.int32(list(itertools.product(range(2), repeat=2)))
    p, q = jnp.tile(jnp.log(jnp.array([0.7, 0.3])), (4, 3, 1)), jnp.zeros((4, 2, 2))
    keep = acceptance_rules.odds(p, pairs, jnp.full(4, 2), rule, q).keep
    expected = 0
    for passes in itertools.product([True, False], repeat=2):
        coins = jnp.where(jnp.array(passes), keep / 2, (1 + keep) / 2)
        probability = jnp.where(jnp.array(passes), keep, 1 - keep).prod(axis=1)
        expected += probability * acceptance_rules.count_accepted(coins, keep, rule)
    stated = table_numbers("docs/concepts/decoding.md", f"`{rule}`")
    assert stated == pytest.approx([*expected.tolist(), float(expected.mean())], abs=1e-3)


def test_the_example_of_prompts_is_read(saved):
    found = read_prompts(saved("a.jsonl", examples("docs/reference/inputs.md", "jsonl")))
    assert [prompt.id for prompt in found] == ["a:0", "brief"]


def test_ci_runs_the_readmes_test_command():
    [command] = [
        line for line in (ROOT / "README.md").read_text().splitlines() if "bin/pytest" in line
    ]
    assert command in (ROOT / ".ci/run").read_text().splitlines()


def test_the_example_of_deepspecs_lines_is_read(tmp_path):
    (tmp_path / "sums.jsonl").write_text(examples("docs/reference/traces.md", "json"))
    (tmp_path / "origin.toml").write_text(examples("docs/reference/traces.md", "toml"))
    sums = report(tmp_path / "sums.jsonl", provenance=tmp_path / "origin.toml").domains["sums"]
    assert (sums.think.mean_accepted_length, sums.output.mean_accepted_length) == (3, 1.5)


@pytest.mark.parametrize(("name", "thinking"), [("thinking", True), ("control", False)])
def test_the_first_studys_traces_open_and_hold_no_text(name, thinking):
    path = ROOT / f"studies/smollm3_ngram/{name}.jsonl"
    header, records = read_trace(path)
    assert (header.thinking_mode, header.settings["store_text"]) == (thinking, False)
    pairs = [(r.committed.tolist(), r.at_depth(7).committed.tolist()) for r in records]
    assert len(pairs) == len(path.read_text().splitlines()) - 1 == 24
    assert all(stored == walked for stored, walked in pairs)


def test_the_first_studys_traces_give_its_prior_and_its_table():
    folder, page = (
        ROOT / "studies/smollm3_ngram",
        (ROOT / "studies/smollm3_ngram/README.md").read_text(),
    )
    found = report(folder / "thinking.jsonl", folder / "control.jsonl")
    prior = load_config(folder / "prior.toml").acceptance_prior
    assert found.into_measured_claim().to_prior() == prior
    assert len(found.domains) == 3
    for name, domain in found.domains.items():
        [row] = [line for line in page.splitlines() if line.startswith(f"| {name} |")]
        gap = domain.gap.difference
        assert "{:+.2f} [{:+.2f}, {:+.2f}]".format(gap.value, *gap.interval) in row
        assert f"`{domain.verdict}`" in row


def test_the_study_of_three_drafters_has_token_ids_and_no_prompts():
    paths = sorted(ROOT.glob("studies/smollm3_drafters/ngram.*.jsonl.gz"))
    assert paths
    for path in paths:
        lines = [line.fields for line in read_lines(path)][1:]
        assert len({line["id"] for line in lines}) == 64
        assert not any(line.keys() & {"prompt", "text"} for line in lines)
        assert all(len(x["token_ids"]) == 1 + sum(x["acceptance_lengths"]) for x in lines)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["acceptance.py", "scheduling.py", "live.py int4"])
def test_the_study_of_three_drafters_shows_the_tables_that_its_traces_give(command):
    folder = ROOT / "studies/smollm3_drafters"
    printed = subprocess.check_output([sys.executable, *command.split()], cwd=folder, text=True)
    page = (folder / "README.md").read_text()

    def numbers(table):
        return [float(x.replace(",", "")) for x in re.findall(r"[-+]?\d[\d,]*\.?\d*", table)]

    for table in printed.strip().split("\n\n"):
        shown = page[page.index(table.splitlines()[0]) :].partition("\n\n")[0]
        assert re.sub(r"[-+\d]", "", shown) == re.sub(r"[-+\d]", "", table)
        # Replay is in float32, so another processor may round a last digit the other way.
        assert numbers(shown) == pytest.approx(numbers(table), rel=2e-3, abs=1e-9)
