"""Where a number came from. This guards against haste, not forgery."""

import dataclasses
import datetime
from typing import ClassVar, TypeAlias


class SyntheticProvenanceError(ValueError):
    """Something that needs a measurement was given numbers that were not measured."""


@dataclasses.dataclass(frozen=True)
class Synthetic:
    """Numbers from random weights, a simulation or a made-up trace."""

    kind: ClassVar[str] = "synthetic"
    label: str


@dataclasses.dataclass(frozen=True)
class Measured:
    """Numbers from a run of loaded checkpoints. The optional fields are None where unknown."""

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

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            kinds = int | field.type if field.type == float | None else field.type
            if not isinstance(value, kinds) or (isinstance(value, str) and not value.strip()):  # type: ignore[arg-type]
                wanted = getattr(field.type, "__name__", field.type)
                raise ValueError(f"{field.name} must be a non-empty {wanted}, not {value!r}")


Provenance: TypeAlias = Synthetic | Measured


def as_json(provenance: Provenance) -> dict[str, object]:
    """The known fields and `kind`, as plain JSON values."""
    fields = {
        name: value.isoformat() if isinstance(value, datetime.date) else value
        for name, value in dataclasses.asdict(provenance).items()
        if value is not None
    }
    return {"kind": provenance.kind, **fields}
