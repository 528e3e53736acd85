"""The TOML form of `CostTable`. docs/adaptive.md describes it."""

import dataclasses
from typing import Any

import tomli_w

from meridian_jax import provenance
from meridian_jax.errors import InputError, check_keys
from meridian_jax.files import PathLike, reading_toml, write_whole
from meridian_jax.scheduler.cost_table import Costs, CostTable

FORMAT_VERSION = provenance.NEWEST_FORMAT

_TABLES = "provenance", "setup", "batch"
_BATCH_KEYS = [field.name for field in dataclasses.fields(Costs)]


def load_costs(path: PathLike) -> CostTable:
    """Reads what `save_costs` wrote. Any fault is an InputError that names the file."""
    with reading_toml(path, FORMAT_VERSION) as document:
        check_keys("cost table", document, _TABLES, _TABLES)
        origin, setup, batches = (document[key] for key in _TABLES)
        if not isinstance(batches, list) or not all(
            isinstance(table, dict) for table in (origin, setup, *batches)
        ):
            raise InputError("it must have the tables [provenance], [setup] and [[batch]]")
        for batch in batches:
            check_keys("[[batch]]", batch, _BATCH_KEYS, _BATCH_KEYS)
        return CostTable(provenance.from_json(origin), setup, [Costs(**b) for b in batches])


def save_costs(table: CostTable, path: PathLike) -> None:
    """Writes the table whole, or not at all."""
    write_whole(path, tomli_w.dumps(as_plain(table)))


def as_plain(table: CostTable) -> dict[str, Any]:
    """The file's keys and values."""
    return {
        "format_version": provenance.format_version(table.provenance),
        "provenance": provenance.as_json(table.provenance),
        "setup": dict(table.setup),
        "batch": [dataclasses.asdict(costs) for costs in table.batches],
    }
