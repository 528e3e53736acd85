"""Where a number came from. This guards against haste, not forgery."""

import dataclasses
import datetime
import difflib
from collections.abc import Mapping
from typing import Any, ClassVar, TypeAlias


class SyntheticProvenanceError(ValueError):
    """Something that needs a measurement was given numbers that were not measured."""


@dataclasses.dataclass(frozen=True)
class Synthetic:
    """Numbers from random weights, a simulation or a made-up trace."""

    kind: ClassVar[str] = "synthetic"
    label: str

    def __post_init__(self) -> None:
        if not isinstance(self.label, str) or not self.label.strip():
            raise ValueError(f"label must be a non-empty str, not {self.label!r}")


@dataclasses.dataclass(frozen=True)
class Measured:
    """Numbers from a run of loaded checkpoints. The optional fields are None where unknown.

    The exception is `quantization`, the target's weight format: None means that it had none.
    """

    kind: ClassVar[str] = "measured"
    harness: str
    draft_checkpoint: str
    target_model: str
    thinking_mode: bool
    recorded_on: datetime.date
    draft_revision: str | None = None
    target_revision: str | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    rule: str | None = None
    device: str | None = None
    quantization: str | None = None

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            kinds = int | field.type if field.type == float | None else field.type
            if not isinstance(value, kinds) or (isinstance(value, str) and not value.strip()):  # type: ignore[arg-type]
                wanted = getattr(field.type, "__name__", field.type)
                raise ValueError(f"{field.name} must be a non-empty {wanted}, not {value!r}")

    @property
    def models(self) -> str:
        """The target, its quantization if any, and the drafter, in words."""
        stored = f" in {self.quantization}" if self.quantization else ""
        return f"{self.target_model}{stored} drafted by {self.draft_checkpoint}"


Provenance: TypeAlias = Synthetic | Measured


NEWEST_FORMAT = 2


def format_version(*provenances: object) -> int:
    """Returns the version of a file or report that holds these provenances.

    Version 2 adds `quantization`. Whatever has no need of it stays at 1, which every release reads.
    """
    return 2 if any(getattr(one, "quantization", None) for one in provenances) else 1


def as_json(provenance: Provenance) -> dict[str, object]:
    """The known fields and `kind`, as plain JSON values."""
    fields = {
        name: value.isoformat() if isinstance(value, datetime.date) else value
        for name, value in dataclasses.asdict(provenance).items()
        if value is not None
    }
    return {"kind": provenance.kind, **fields}


def from_json(fields: Mapping[str, Any]) -> Provenance:
    """The inverse of `as_json`. Raises ValueError for a missing, unknown or ill-typed field."""
    fields = dict(fields)
    kinds: dict[str, type[Provenance]] = {Measured.kind: Measured, Synthetic.kind: Synthetic}
    if (kind := kinds.get(str(name := fields.pop("kind", None)))) is None:
        raise ValueError(f"kind must be 'measured' or 'synthetic', not {name!r}")
    known = {field.name: field.default for field in dataclasses.fields(kind)}
    if unknown := [name for name in fields if name not in known]:
        near = difflib.get_close_matches(unknown[0], known, n=1)
        hint = f"did you mean {near[0]!r}?" if near else f"use {', '.join(known)}"
        raise ValueError(f"unknown key {unknown[0]!r}; {hint}")
    if missing := [k for k, v in known.items() if v is dataclasses.MISSING and k not in fields]:
        raise ValueError(f"it lacks {', '.join(missing)}")
    if isinstance(date := fields.get("recorded_on"), str):
        fields["recorded_on"] = datetime.date.fromisoformat(date)
    return kind(**fields)
