"""Prints the study's tables of acceptance by phase, and draws its figure.

Usage: python acceptance.py [FIGURE.svg]
"""

import sys
from pathlib import Path

import numpy as np
from matplotlib.lines import Line2D
from responses import DEPTH, DRAFTERS, LABELS, control, print_table, thinking

from meridian_jax.measuring.study.comparison import phase_gap, study
from meridian_jax.measuring.study.contrast import contrasts
from meridian_jax.measuring.study.ledger import PHASES, DraftOutcome, Ledger, survival
from meridian_jax.measuring.study.position_control import adjusted_gap, moments
from meridian_jax.measuring.study.position_matching import Side, match_positions
from meridian_jax.measuring.study.statistics import (
    Estimate,
    corrected_length,
    jackknife,
    ratio_of_sums,
)
from meridian_jax.utils.figures import INK, MARKERS, PALETTE, Figure

EDGES = np.array([1e-4, 0.35, 0.7, 1.05, 1.4, 1.75, 2.1])  # The bins of entropy, in nats.
THINK, OUTPUT = PHASES


def counts_by_entropy(ledger: Ledger) -> np.ndarray:
    """Counts accepted and other draft tokens, as [prompts, phase, depth, bin of entropy, 2]."""
    entropies = [record.entropy for record in ledger.records]
    firsts, entropy = np.cumsum([0, *map(len, entropies)]), np.concatenate(entropies)
    counts = np.zeros((len(entropies), len(PHASES), DEPTH, len(EDGES) + 1, 2))
    for k, drafts in enumerate(ledger.drafts()):
        bins = np.digitize(entropy[firsts[drafts.response] + drafts.token], EDGES)
        failed = np.int_(drafts.fate != DraftOutcome.ACCEPTED)
        np.add.at(counts[:, :, k], (drafts.response, drafts.phase, bins, failed), 1)
    return ledger.by_prompt(counts)


def gap_at_equal_entropy(counts: np.ndarray) -> np.ndarray:
    """Returns the gap if thinking had the answers' entropies, from [..., phase, depth, bin, 2]."""
    think, output = np.moveaxis(counts, -4, 0)
    shares = think / np.maximum(think.sum(axis=-1, keepdims=True), 1)
    weighted = shares * output.sum(axis=-1, keepdims=True)
    return corrected_length(weighted.sum(axis=-2)) - corrected_length(output.sum(axis=-2))


def length(ledger: Ledger, phase: int) -> Estimate | None:
    """Returns one phase's corrected length."""
    return jackknife(corrected_length, ledger.by_prompt(survival(ledger.fates[:, phase])))


def mean_entropy(ledger: Ledger, phase: int) -> Estimate | None:
    """Returns the target's mean entropy over one phase's tokens."""
    sums = []
    for record in ledger.records:
        start, end = record.think_span
        own = record.entropy[start:end] if phase == THINK else record.entropy[end:]
        sums.append([np.sum(own), len(own)])
    return jackknife(ratio_of_sums, ledger.by_prompt(np.array(sums)))


def print_lengths() -> None:
    """Prints each drafter's corrected length in each phase, and the target's entropy there."""
    rows: list[list[object]] = [["", "Thinking", "Answer", "Thinking off"]]
    for name, label in LABELS.items():
        arms = (thinking(name), THINK), (thinking(name), OUTPUT), (control(name), OUTPUT)
        cells = (f"{length(*arm):.2f}, in {arm[0].counted_to(arm[1]).sum():,}" for arm in arms)
        rows.append([label, *cells])
    print_table(*rows, ["Entropy, in nats", *(f"{mean_entropy(*arm):.2f}" for arm in arms)])


def print_gaps() -> None:
    """Prints the gaps over all domains, and SmolLM2's contrasts with the other two drafters."""
    rows: list[list[object]] = [["Gap", "Raw", "At equal positions", "At equal entropy"]]
    counts = {name: counts_by_entropy(thinking(name)) for name in DRAFTERS}
    for name, label in LABELS.items():
        gap, by_entropy = phase_gap(thinking(name)), jackknife(gap_at_equal_entropy, counts[name])
        rows.append([label, *(f"{x:+.2f}" for x in (gap.difference, gap.adjusted, by_entropy))])
    for other in ("int4", "ngram"):
        pooled = contrasts(thinking("smollm2"), thinking(other))[-1]
        both = np.stack([counts["smollm2"], counts[other]], axis=1)
        by_entropy = jackknife(lambda x: -np.diff(gap_at_equal_entropy(x))[..., 0], both)
        found = pooled.raw.difference, pooled.adjusted.difference, by_entropy
        rows.append([f"SmolLM2 minus {LABELS[other].lower()}", *(f"{x:+.2f}" for x in found)])
    print_table(*rows)


def log_rejection_ratio(output: np.ndarray, gap: np.ndarray) -> np.ndarray:
    """Returns the log of thinking's rejection rate over the answer's, from a length and a gap.

    Each rate is the constant one per draft token that would give the phase's corrected length.
    """
    rates = np.linspace(0, 1, 10_001)
    lengths = np.polyval(np.ones(DEPTH + 1), rates)
    think, answer = (1 - np.interp(x, lengths, rates) for x in (output + gap, output))
    return np.log(think / answer)


def print_rejection_ratios() -> None:
    """Prints the primary result on another scale: as a factor on the rate of rejection."""

    def by_position(sums: np.ndarray) -> np.ndarray:
        return log_rejection_ratio(corrected_length(sums[..., -2:]), adjusted_gap(sums))

    def by_entropy(counts: np.ndarray) -> np.ndarray:
        output = corrected_length(counts[..., OUTPUT, :, :, :].sum(axis=-2))
        return log_rejection_ratio(output, gap_at_equal_entropy(counts))

    both = thinking("smollm2"), thinking("int4")
    controls = {
        "At equal positions": (by_position, [one.by_prompt(moments(one)) for one in both]),
        "At equal entropy": (by_entropy, [*map(counts_by_entropy, both)]),
    }
    rows: list[list[object]] = [
        ["Rejections, thinking over answer", "SmolLM2", "int4 copy", "Ratio"]
    ]
    for label, (log_ratio, sums) in controls.items():
        logs = (
            jackknife(lambda x, f=log_ratio, w=weights: f(x) @ w, np.stack(sums, axis=1))
            for weights in ([1, 0], [0, 1], [1, -1])
        )
        factors = (Estimate(np.exp(x.value), tuple(np.exp(x.interval))) for x in logs)
        rows.append([label, *(f"{factor:.2f}" for factor in factors)])
    print_table(*rows)


def print_controls() -> None:
    """Prints each phase's corrected length minus that with thinking off, at matched positions."""
    domains = thinking("ngram").domains
    rows: list[list[object]] = [["Minus thinking off", *domains]]
    for name, label in LABELS.items():
        for phase, word in ((THINK, "thinking"), (OUTPUT, "answer")):
            on, off = thinking(name).only, control(name).only
            found = (match_positions(Side(on(x), phase), Side(off(x), OUTPUT)) for x in domains)
            cells = (f"{one.difference:+.2f}" if one else "no overlap" for one in found)
            rows.append([f"{label}, {word}", *cells])
    print_table(*rows)


def print_domains() -> None:
    """Prints each domain's primary contrast, and each drafter's adjusted verdict there."""
    rows: list[list[object]] = [["", "Contrast, raw", "At equal positions", *LABELS.values()]]
    results = [study(thinking(name)).domains for name in DRAFTERS]
    for one in contrasts(thinking("smollm2"), thinking("int4"))[:-1]:
        cells = f"{one.raw.difference:+.2f}", f"{one.adjusted.difference:+.2f}"
        verdicts = (f"`{domains[one.domain].adjusted_verdict}`" for domains in results)
        rows.append([one.domain, *cells, *verdicts])
    print_table(*rows)


def draw() -> Figure:
    """Draws the gaps by domain, and the first draft token's acceptance by entropy."""
    figure, keys = Figure(4.2), []
    left, right = figure.subplots(1, 2)
    domains = thinking("ngram").domains
    for index, (name, label) in enumerate(LABELS.items()):
        ledger, style = thinking(name), {"color": PALETTE[index], "marker": MARKERS[index]}
        gaps = [phase_gap(one).adjusted for one in (ledger, *map(ledger.only, domains))]
        margins = [gap.interval[1] - gap.value for gap in gaps]
        rows = np.arange(len(gaps)) + 0.22 * (index - 1)
        left.errorbar([gap.value for gap in gaps], rows, xerr=margins, linestyle="", **style)
        think, output = counts_by_entropy(ledger).sum(axis=0)[:, 0]
        for counts, line in ((think, {"linestyle": "--", "mfc": "white"}), (output, {})):
            right.plot(counts[:, 0] / counts.sum(axis=1), **style, **line)
        keys.append(Line2D([], [], label=label, linestyle="", **style))
    keys += [
        Line2D([], [], color=INK, ls=s, label=x) for s, x in (("--", "Thinking"), ("-", "Answer"))
    ]
    left.axvline(0, color=INK, linewidth=1)
    left.set_yticks(range(len(domains) + 1), ["all", *domains])
    left.invert_yaxis()
    left.set(title="Gap at equal positions", xlabel="thinking minus answer, in tokens per cycle")
    names = ["0", *(f"<{edge:g}" for edge in EDGES[1:]), "more"]
    right.set_xticks(range(len(names)), names)
    right.set(
        title="First draft tokens accepted", xlabel="target's entropy, in nats", ylim=(0, 1.03)
    )
    return figure.finished(keys, columns=5)


if __name__ == "__main__":
    print_lengths()
    print_gaps()
    print_rejection_ratios()
    print_domains()
    print_controls()
    for path in sys.argv[1:]:
        Path(path).write_text(draw().to_svg())
