"""Fits a prior on the even rows, and replays the odd rows with and without knowledge of the phase.

Usage: python scheduling.py
"""

import dataclasses
import tempfile
from pathlib import Path

import numpy as np
from responses import DEPTH, DRAFTERS, HERE, LABELS, is_held_out, only, print_table, split, thinking
from scipy import stats

from meridian_jax import Replay, SpeculationConfig
from meridian_jax.measuring.study.claim import PhaseCounts
from meridian_jax.measuring.study.ledger import PHASES, Ledger, survival
from meridian_jax.measuring.study.statistics import (
    Estimate,
    corrected_length,
    jackknife,
    ratio_of_sums,
)
from meridian_jax.scheduler import Adaptive, BatchCosts, Fixed, load_costs

NO_PRIOR = SpeculationConfig(policy="adaptive", baseline_proposal_len=DEPTH, max_proposal_len=DEPTH)
DEPTHS = range(1, DEPTH + 1)
Choice = tuple[str, int]  # A drafter, and a fixed depth.


def fitted(drafter: str) -> Ledger:
    """Returns a drafter's cycles on the even rows."""
    return only(thinking(drafter), lambda record: not is_held_out(record.id))


def with_prior(drafter: str, *, by_phase: bool = True) -> SpeculationConfig:
    """Returns the config with the even rows' prior, or with its two phases pooled."""
    claim = fitted(drafter).into_measured_claim()
    if not by_phase:
        both = PhaseCounts(*map(np.add, claim.think, claim.output))
        claim = dataclasses.replace(claim, think=both, output=both)
    return dataclasses.replace(NO_PRIOR, acceptance_prior=claim.to_prior())


def open_replays() -> dict[str, Replay]:
    """Returns each drafter's replay of the first sample of the odd rows."""
    with tempfile.TemporaryDirectory() as folder:
        split(Path(folder))
        traces = {name: HERE / f"{name}.replayed.jsonl.gz" for name in DRAFTERS}
        traces["ngram"] = Path(folder, "replayed.jsonl")
        return {name: Replay(path, HERE / f"{name}.costs.toml") for name, path in traces.items()}


def geometric_mean(ratios: np.ndarray) -> Estimate:
    """Returns the geometric mean of one ratio per prompt, with its 95% t interval."""
    interval = stats.ttest_1samp(np.log(ratios), 0).confidence_interval()
    return Estimate(stats.gmean(ratios), tuple(np.exp(interval)))


def total_ratio(first: np.ndarray, second: np.ndarray) -> Estimate | None:
    """Returns the ratio of two total times, with a jackknife over the prompts that they sum."""
    return jackknife(ratio_of_sums, np.stack([first, second], axis=1, dtype=float))


def print_policies(replays: dict[str, Replay]) -> None:
    """Prints `adaptive`'s speedup, and what a prior and hindsight add to it."""
    header = [
        "",
        "Prior: thinking, answer",
        "`adaptive`, over plain",
        "With the prior, over without",
        "By phase, over pooled",
    ]
    rows: list[list[object]] = [[*header, "Hindsight, over `adaptive`"]]
    for name, replay in replays.items():
        none, pooled, by_phase = (
            replay.speedups(Adaptive(config, replay.costs, replay.deterministic))
            for config in (NO_PRIOR, with_prior(name, by_phase=False), with_prior(name))
        )
        ratios = none, by_phase / none, by_phase / pooled, replay.hindsight() / none
        prior = with_prior(name).acceptance_prior
        rates = f"{prior.think:.2f}, {prior.output:.2f}"
        rows.append([LABELS[name], rates, *(f"{geometric_mean(x):.3f}" for x in ratios)])
    print_table(*rows)


def plain_step(costs: BatchCosts) -> float:
    """Returns a table's time for a plain step, the unit in which different tables are compared."""
    return float(np.mean([row[0] for row in costs.verify_us]))


def fitted_times(choice: Choice) -> np.ndarray:
    """Estimates the plain steps [phases] that the even rows would take, from their counts."""
    drafter, depth = choice
    ledger, costs = fitted(drafter), load_costs(HERE / f"{drafter}.costs.toml").for_batch(1)
    cycles, times = ledger.cycles, []
    contexts = cycles.start + np.take([r.num_input_tokens for r in ledger.records], cycles.response)
    for phase in PHASES:
        own = ledger.counted_to(phase, "think")
        draft, verify = map(np.asarray, costs.at(contexts[own].mean()))
        cycle = draft[depth] + verify[np.minimum(cycles.proposed[own], depth)].mean()
        per_cycle = corrected_length(survival(ledger.fates[:, phase, :depth].sum(axis=0)))
        times.append(cycles.committed[own].sum() / per_cycle * cycle)
    return np.array(times) / plain_step(costs)


def replayed_times(replay: Replay, depth: int) -> np.ndarray:
    """Returns the plain steps [phases, responses] at a fixed depth, with responses by id."""
    order = np.argsort([record.id for record in replay.records])
    times = np.asarray(replay.cycles(Fixed(depth)).microseconds) / plain_step(replay.costs)
    thinks = np.arange(times.shape[1]) < [[record.think_span[1]] for record in replay.records]
    return np.array([(times * own).sum(axis=1)[order] for own in (thinks, ~thinks)])


def print_choice_by_phase(replays: dict[str, Replay]) -> None:
    """Prints the gain from a drafter and a depth for each phase. Switching is taken to be free."""
    choices = [(name, depth) for name in DRAFTERS for depth in DEPTHS]
    estimated = np.array([fitted_times(choice) for choice in choices])
    times = np.array([replayed_times(replays[name], depth) for name, depth in choices])
    rows: list[list[object]] = [["Chosen on", "One choice", "Thinking", "Answer", "Gain"]]
    for label, totals in (("Even rows", estimated), ("The replayed rows", times.sum(axis=2))):
        single, (think, output) = totals.sum(axis=1).argmin(), totals.argmin(axis=0)
        gain = total_ratio(times[single].sum(axis=0), times[think, 0] + times[output, 1])
        names = (f"{LABELS[choices[i][0]]} at {choices[i][1]}" for i in (single, think, output))
        rows.append([label, *names, "same choice" if single == think == output else f"{gain:.3f}"])
    gain = total_ratio(times.sum(axis=1).min(axis=0), times.min(axis=0).sum(axis=0))
    print_table(*rows, ["Each response itself", "", "", "", f"{gain.value:.3f}"])


if __name__ == "__main__":
    opened = open_replays()
    print_policies(opened)
    print_choice_by_phase(opened)
