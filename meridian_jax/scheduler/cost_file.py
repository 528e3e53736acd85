"""The TOML form of `CostTable`. docs/adaptive.md describes it."""

import dataclasses
import os
import tomllib
from pathlib import Path
from typing import Any

import tomli_w

from meridian_jax import provenance
from meridian_jax.errors import InputError, check_choice, naming
from meridian_jax.files import write_whole
from meridian_jax.scheduler.cost_table import Costs, CostTable

FORMAT_VERSION = 1


def load_costs(path: str | os.PathLike[str]) -> CostTable:
    """Reads what `save_costs` wrote. Any fault is an InputError that names the file."""
    with naming(path):
        document = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
        if (version := document.pop("format_version", None)) != FORMAT_VERSION:
            raise InputError(f"format_version is {version!r}; this release reads {FORMAT_VERSION}")
        _check_keys("a cost table", document, ["provenance", "setup", "batch"])
        origin, setup, batches = (document[key] for key in ("provenance", "setup", "batch"))
        if not isinstance(batches, list) or not all(
            isinstance(table, dict) for table in (origin, setup, *batches)
        ):
            raise InputError("it must have the tables [provenance], [setup] and [[batch]]")
        for batch in batches:
            _check_keys("[[batch]]", batch, [field.name for field in dataclasses.fields(Costs)])
        return CostTable(provenance.from_json(origin), setup, [Costs(**b) for b in batches])


def save_costs(table: CostTable, path: str | os.PathLike[str]) -> None:
    """Writes the table whole, or not at all."""
    write_whole(path, tomli_w.dumps(as_plain(table)))


def as_plain(table: CostTable) -> dict[str, Any]:
    """The file's keys and values."""
    return {
        "format_version": FORMAT_VERSION,
        "provenance": provenance.as_json(table.provenance),
        "setup": dict(table.setup),
        "batch": [dataclasses.asdict(costs) for costs in table.batches],
    }


def _check_keys(where: str, table: dict[str, Any], keys: list[str]) -> None:
    for key in table:
        check_choice(f"key of {where},", key, keys)
    if missing := [key for key in keys if key not in table]:
        raise InputError(f"{where} lacks {', '.join(missing)}")
