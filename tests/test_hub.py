"""SmolLM2-135M-Instruct from the hub, against what data/record.py saw transformers do."""

import json
import subprocess
import sys

import pytest

from meridian_jax import Decoder, InputError
from tests.toys import DATA, THINKER

pytestmark = pytest.mark.hub

RECORDED = json.loads((DATA / "smollm2_135m.json").read_text())
MODEL, PROMPT, BUDGET = RECORDED["model"], RECORDED["prompt"], len(RECORDED["greedy_ids"])


def test_float32_matches_transformers():
    decoder = Decoder(MODEL, "ngram", dtype="float32")
    found = decoder.generate(PROMPT, max_new_tokens=BUDGET, depth=1, logprobs=True)
    assert (found.prompt_ids, found.token_ids) == (RECORDED["prompt_ids"], RECORDED["greedy_ids"])
    assert found.logprobs == pytest.approx(RECORDED["logprobs"], abs=1e-3)
    assert sum(cycle.accepted for cycle in found.cycles) > 0
    assert found.text == decoder.models.tokenizer.decode(found.token_ids)


def test_the_command_in_bfloat16_with_the_model_drafting_for_itself():
    flags = [f"--target={MODEL}", f"--drafter={MODEL}", f"--prompt={PROMPT}", "--depth=1"]
    command = [sys.executable, "-m", "meridian_jax", "generate", *flags, "--max_new_tokens=15"]
    command += ["--policy=guarded"]
    found = json.loads(subprocess.check_output([*command, "--json"]))
    assert found["token_ids"][:8] == RECORDED["greedy_ids"][:8]  # None of these is a near tie.
    assert found["acceptance_lengths"] == [2] * 7


def test_a_real_tokenizer_of_another_family_is_refused(no_loading):
    with pytest.raises(InputError, match="another tokenizer"):
        Decoder(MODEL, THINKER)
