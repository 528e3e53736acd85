"""The sampling settings of a run, which target and drafter share."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from meridian_jax.errors import InputError, check_int, check_number
from pallas_kernels import Sampler

# Settings of generation_config.json that Meridian does not apply, with their neutral values.
_NOT_APPLIED: Mapping[str, object] = {
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "min_p": 0,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "num_beams": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "stop_strings": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
}


@dataclasses.dataclass(frozen=True)
class Sampling:
    """The distribution to decode from. Temperature 0 is greedy; top-k 0 and top-p 1 are off."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature, 0, 1_000_000)
        check_int("top_k", self.top_k, 0, 2**31 - 1)
        check_number("top_p", self.top_p, 0, 1)
        if self.top_p == 0:
            raise InputError("top_p must be above 0; for greedy decoding, use temperature 0")

    @classmethod
    def from_hf(cls, generation: Mapping[str, Any]) -> Self:
        """A checkpoint's defaults. Warns by name of any that Meridian does not apply."""
        given = {key: value for key, value in generation.items() if value is not None}
        for key, neutral in _NOT_APPLIED.items():
            if given.get(key, neutral) != neutral:
                message = f"the checkpoint suggests {key} = {given[key]!r}, which is not applied"
                warnings.warn(message, stacklevel=2)
        temperature = given.get("temperature", 1.0) if given.get("do_sample") else 0.0
        return cls(temperature, given.get("top_k", 0), given.get("top_p", 1.0))

    def sampler(self) -> Sampler:
        """These settings as arrays, with None for a stage that is off."""
        if self.temperature == 0:
            return Sampler(None, None, None)
        return Sampler(
            np.float32(max(self.temperature, 1e-30)),
            np.float32(self.top_k) if self.top_k else None,
            np.float32(self.top_p) if self.top_p < 1 else None,
        )
