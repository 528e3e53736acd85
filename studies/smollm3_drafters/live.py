"""Times `adaptive` with and without the prior, in alternation, on held-out prompts.

Each finished prompt is appended to DRAFTER.live.csv, and is skipped when the script runs again.
Without a folder of prompts, it only prints the summary of that file.

Usage: python live.py DRAFTER [FOLDER_OF_PROMPT_FILES]
"""

import csv
import sys
from pathlib import Path

import numpy as np
from responses import DRAFTERS, HERE, TARGET, is_held_out, print_table, thinking
from scheduling import NO_PRIOR, geometric_mean, open_replays, with_prior

from meridian_jax import Decoder, read_prompts
from meridian_jax.decoding import Options
from meridian_jax.decoding.runtime.job import Job
from meridian_jax.measuring.speed.interleaving import interleaved
from meridian_jax.measuring.traces.schema import Record
from meridian_jax.scheduler import Adaptive

COLUMNS = "id", "tokens", "cycles_without", "cycles_with", "seconds_without", "seconds_with"


def chosen(drafter: str) -> list[Record]:
    """Returns each domain's two shortest finished responses, of the odd rows' first samples."""
    ledger, found = thinking(drafter), []
    for domain in ledger.domains:
        own = (r for r in ledger.only(domain).records if is_held_out(r.id) and r.sample == 0)
        finished = (record for record in own if record.finish_reason == "stop")
        found += sorted(finished, key=lambda record: record.committed.sum())[:2]
    return found


def results(drafter: str) -> list[dict[str, str]]:
    """Returns the rows of the drafter's file of results."""
    return [*csv.DictReader((HERE / f"{drafter}.live.csv").read_text().splitlines())]


def time_missing(drafter: str, folder: Path) -> None:
    """Decodes each chosen prompt that has no result yet, under both policies in turns."""
    if not (path := HERE / f"{drafter}.live.csv").exists():
        path.write_text(",".join(COLUMNS) + "\n")
    decoder, done = Decoder(TARGET, DRAFTERS[drafter]), {row["id"] for row in results(drafter)}
    files = [folder / f"{domain}.jsonl" for domain in thinking(drafter).domains]
    prompts = {prompt.id: prompt for prompt in read_prompts(files, rows_per_domain=16)}
    shared = {"thinking": True, "max_new_tokens": 3500, "costs": HERE / f"{drafter}.costs.toml"}
    policies = [Options.from_keywords(config=x, **shared) for x in (NO_PRIOR, with_prior(drafter))]
    for record in (record for record in chosen(drafter) if record.id not in done):
        jobs = (Job(decoder.models, [prompts[record.id]], options) for options in policies)
        runs = (job.transcripts(streaming=True, overlap=False) for job in jobs)
        both = [transcript for [transcript] in interleaved(dict(enumerate(runs))).values()]
        tokens = 1 + record.committed.sum()
        if both[0].token_ids != both[1].token_ids or len(both[0].token_ids) != tokens:
            raise RuntimeError(f"{record.id} was not decoded as it was recorded")
        seconds = (round(sum(cycle.seconds for cycle in one.cycles), 3) for one in both)
        with path.open("a", newline="") as file:
            row = record.id, tokens, *(len(one.cycles) for one in both), *seconds
            csv.writer(file, lineterminator="\n").writerow(row)


def print_summary(drafter: str) -> None:
    """Prints the live gain from the prior, beside what replay gives for the same responses."""
    rows, replay = results(drafter), open_replays()[drafter]
    tokens, _, _, without, with_it = np.array([[*row.values()][1:] for row in rows], float).T
    places = [[record.id for record in replay.records].index(row["id"]) for row in rows]
    modelled = [
        np.asarray(replay.cycles(Adaptive(config, replay.costs, replay.deterministic)).microseconds)
        for config in (NO_PRIOR, with_prior(drafter))
    ]
    times = {"Live": (without, with_it), "Replay": [x.sum(axis=1)[places] / 1e6 for x in modelled]}
    table: list[list[object]] = [["", "Tokens per second, without", "With the prior", "Ratio"]]
    for name, (first, second) in times.items():
        speeds = (f"{(tokens - 1).sum() / seconds.sum():.2f}" for seconds in (first, second))
        table.append([name, *speeds, f"{geometric_mean(first / second):.3f}"])
    print_table(*table)


if __name__ == "__main__":
    name, *folders = sys.argv[1:]
    for one in folders:
        time_missing(name, Path(one))
    print_summary(name)
