"""The TOML form of `SpeculationConfig`. docs/configuration.md describes it."""

import dataclasses
import os
import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Any

import tomli_w

from meridian_jax import provenance
from meridian_jax.errors import InputError, check_choice, naming
from meridian_jax.files import write_whole
from meridian_jax.scheduler.config import SpeculationConfig
from meridian_jax.scheduler.costs import CostModel
from meridian_jax.scheduler.guard import Guard
from meridian_jax.scheduler.prior import Measured

FORMAT_VERSION = 1

Table = dict[str, Any]


def load_config(path: str | os.PathLike[str]) -> SpeculationConfig:
    """Reads a TOML file. Any fault is an InputError that names the file."""
    with naming(path):
        return _parse(_read(path))


def names_policy(path: str | os.PathLike[str] | None) -> bool:
    """Whether there is a file, and it chooses a policy. The command line has its own default."""
    return path is not None and "policy" in _read(path)["speculation"]


def save_config(
    config: SpeculationConfig, path: str | os.PathLike[str], *, name_policy: bool = False
) -> None:
    """Writes what `load_config` reads back. It leaves out defaults, but can `name_policy`."""
    default = dataclasses.asdict(SpeculationConfig()) | ({"policy": None} if name_policy else {})
    table = {
        key: value for key, value in dataclasses.asdict(config).items() if value != default[key]
    }
    if prior := table.get("acceptance_prior"):
        origin = prior.pop("provenance")
        table["acceptance_prior"] = {
            k: v for k, v in (prior | origin).items() if v not in (None, ())
        }
    write_whole(path, tomli_w.dumps({"format_version": FORMAT_VERSION, "speculation": table}))


def _read(path: str | os.PathLike[str]) -> Table:
    return tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))


def _parse(document: Table) -> SpeculationConfig:
    document = _versioned(document)
    _check_keys(document, "top-level", ["speculation"])
    if "speculation" not in document:
        raise InputError("there is no [speculation] table")
    table = _table(document, "speculation")
    _check_keys(table, "[speculation]", _fields(SpeculationConfig))
    for name, kind in (("cost", CostModel), ("guard", Guard)):
        if name in table:
            _check_keys(_table(table, name), f"[speculation.{name}]", _fields(kind))
            table[name] = kind(**table[name])
    if "acceptance_prior" in table:
        table["acceptance_prior"] = _parse_prior(_table(table, "acceptance_prior"))
    if isinstance(most := table.get("max_proposal_len"), int):
        table.setdefault(
            "baseline_proposal_len", min(SpeculationConfig.baseline_proposal_len, most)
        )
    return SpeculationConfig(**table)


def _parse_prior(table: Table) -> Measured:
    where = "[speculation.acceptance_prior]"
    table = _versioned(table)
    origin_fields = _fields(provenance.Measured)
    fields = _fields(Measured) | origin_fields
    del fields["provenance"]
    _check_keys(table, where, fields)
    required = [name for name, field in fields.items() if field.default is dataclasses.MISSING]
    if missing := [name for name in required if name not in table]:
        raise InputError(f"{where} lacks {', '.join(missing)}")
    origin = {name: table.pop(name) for name in origin_fields if name in table}
    return Measured(provenance=provenance.Measured(**origin), **table)


def _versioned(table: Table) -> Table:
    """The table without its optional `format_version`, which is checked before any other key."""
    version = table.get("format_version", FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise InputError(f"format_version is {version!r}; this release reads {FORMAT_VERSION}")
    return {key: value for key, value in table.items() if key != "format_version"}


def _table(parent: Table, name: str) -> Table:
    if not isinstance(parent[name], dict):
        raise InputError(f"{name} must be a table, not {parent[name]!r}")
    return parent[name]


def _check_keys(table: Table, where: str, known: Collection[str]) -> None:
    for key in table:
        check_choice(f"{where} key", key, known)


def _fields(kind: type) -> dict[str, dataclasses.Field[Any]]:
    return {field.name: field for field in dataclasses.fields(kind)}
