"""A report as one HTML page, which loads nothing and runs no script."""

from collections.abc import Sequence
from importlib import resources

import jinja2

from meridian_jax.errors import check_choice
from meridian_jax.measuring import plots, report_tables
from meridian_jax.measuring.study import Study
from meridian_jax.measuring.trace import Record, Span
from meridian_jax.scheduler import CostModel
from meridian_jax.terminal import printable

_TIMELINES_A_RUN = 3


def render(runs: Sequence[Study], cost: CostModel, timelines: Sequence[str] = ()) -> str:
    """Without prompt ids in `timelines`, it draws one response from each of a few domains."""
    known = {r.id for run in runs for r in run.ledger.records if r.id and len(r.phases)}
    for name in timelines:
        check_choice("prompt id", name, known)
    source = resources.files(__package__).joinpath("report_page.html").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return template.render(
        stamp=report_tables.STAMP if any(map(report_tables.is_synthetic, runs)) else None,
        runs=[
            {
                "description": printable(report_tables.describe(run)),
                "notes": map(printable, report_tables.notes(run)),
                "timelines": [plots.to_svg(plots.timeline(run, r)) for r in _drawn(run, timelines)],
            }
            for run in runs
        ],
        tables=report_tables.tables(runs, cost),
        printable=printable,
        plots={
            "phases": plots.to_svg(plots.lengths_by_phase(runs)),
            "positions": plots.to_svg(plots.acceptance_by_position(runs)),
        },
    )


def _drawn(run: Study, names: Sequence[str]) -> list[Record]:
    """Sample 0 of each name; or by domain, the first response by id of those with both phases."""
    records = [record for record in run.ledger.records if len(record.phases)]
    if names:
        return [record for record in records if record.id in names and record.sample == 0]

    def has_both(record: Record) -> bool:
        return Span.THINK in record.phases and Span.OUTPUT in record.phases

    domains = sorted({record.domain for record in records})[:_TIMELINES_A_RUN]
    return [max((r for r in records if r.domain == domain), key=has_both) for domain in domains]
