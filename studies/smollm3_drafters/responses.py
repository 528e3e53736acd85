"""Selects the study's responses, and opens each drafter's traces of them.

Usage: python responses.py FOLDER, which writes the responses to score into two files there.
"""

import functools
import json
import sys
from collections.abc import Callable
from pathlib import Path

from meridian_jax.measuring.study.ledger import Ledger
from meridian_jax.measuring.traces.files import read_lines, read_trace
from meridian_jax.measuring.traces.schema import Record

HERE = Path(__file__).parent
DECODED = HERE / "ngram.thinking.jsonl.gz"
TARGET, DEPTH = "HuggingFaceTB/SmolLM3-3B", 4
DRAFTERS = {"smollm2": "HuggingFaceTB/SmolLM2-360M-Instruct", "int4": "self:int4", "ngram": "ngram"}
LABELS = {"smollm2": "SmolLM2", "int4": "int4 copy", "ngram": "Lookup"}


def is_held_out(prompt_id: str | None) -> bool:
    """Returns True for an odd row of a prompt file, on which nothing is fitted."""
    return int(str(prompt_id).rpartition(":")[2]) % 2 == 1


def split(folder: Path) -> None:
    """Writes the responses that reach an answer to `replayed.jsonl` and `others.jsonl`.

    The longest come first, so that a batch stays full until near its end.
    """
    header, *responses = (line.fields for line in read_lines(DECODED))
    parts = {"replayed": [header], "others": [header]}
    for one in sorted(responses, key=lambda one: -len(one["token_ids"])):
        if "output" in one["phases"]:
            is_replayed = is_held_out(one["id"]) and one["sample"] == 0
            parts["replayed" if is_replayed else "others"].append(one)
    for name, lines in parts.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(one) + "\n" for one in lines))


@functools.cache
def thinking(drafter: str) -> Ledger:
    """Returns a drafter's cycles on all the responses that reach an answer."""
    if drafter != "ngram":
        return _open(f"{drafter}.replayed").merge(_open(f"{drafter}.others"))
    scored = {(one.id, one.sample) for one in thinking("smollm2").records}
    return only(_open("ngram.thinking"), lambda one: (one.id, one.sample) in scored)


def control(drafter: str) -> Ledger:
    """Returns a drafter's cycles with thinking off."""
    return _open(f"{drafter}.control")


def only(ledger: Ledger, is_wanted: Callable[[Record], bool]) -> Ledger:
    """Returns a ledger of some of the responses."""
    return Ledger(ledger.header, tuple(filter(is_wanted, ledger.records)))


def print_table(*rows: list[object]) -> None:
    """Prints a Markdown table whose first row is its header."""
    for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]):
        print(f"| {' | '.join(map(str, row))} |")
    print()


def _open(name: str) -> Ledger:
    return Ledger.of(*read_trace(HERE / f"{name}.jsonl.gz", dense=False))


if __name__ == "__main__":
    split(Path(sys.argv[1]))
