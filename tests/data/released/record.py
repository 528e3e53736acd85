"""Writes the samples and `api.json` in this folder. Run it with commit c62cf52 only.

The files stand for what users stored with that release, so a later commit must never write them
again. To reproduce them, copy this script into a checkout of c62cf52 and run, from its root:

    python -m tests.data.released.record

`tests/test_released.py` imports the helpers, so that it sees a later commit in the same way.
"""

import contextlib
import dataclasses
import enum
import importlib
import inspect
import io
import json
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
import tomllib
import typing
from pathlib import Path
from unittest import mock

HERE = Path(__file__).resolve().parent
DATA = HERE.parent
PLACEHOLDER = "<data>"  # Checkpoints are stored by their resolved path.
TEXT_SUFFIXES = {".json", ".jsonl", ".toml"}

PACKAGES = [
    "meridian_jax",
    *(f"meridian_jax.{name}" for name in ("decoding", "drafters", "measuring", "models")),
    *(f"meridian_jax.{name}" for name in ("scheduler", "training")),
    "pallas_kernels",
]
DOCUMENTED = {
    "meridian_jax.measuring.deepspec": ["read_deepspec", "read_provenance"],
    "meridian_jax.measuring.plots": ["acceptance_by_position", "lengths_by_phase", "timeline"],
    "meridian_jax.provenance": ["Measured", "Synthetic"],
}
SPECIAL_METHODS = {"__call__", "__iter__", "__next__"}

TARGET = f"--target={PLACEHOLDER}/thinker --dtype=float32"
NGRAM = f"{TARGET} --drafter=ngram --temperature=0"
RECORD = "--thinking --max_new_tokens=80 --batch_size=2"
TRAIN = f"train {TARGET} --prompts=sums.jsonl --config=training.toml --out=run"
# By the file that each command writes. Without --out, the file holds its standard output.
COMMANDS = {
    "costs.toml": f"profile {NGRAM} --depths=1,3 --contexts=16,64 --batch_sizes=1,2 --depth=3 "
    "--repeats=5 --out=costs.toml",
    "dense.jsonl": f"record {NGRAM} {RECORD} --prompts=sums.jsonl --depth=3 --out=dense.jsonl "
    "--control_out=control.jsonl",
    "hybrid.jsonl": f"record {TARGET} --drafter=ngram+{PLACEHOLDER}/thinker --temperature=0 "
    f"{RECORD} --prompts=copying.jsonl --depth=2 --store_text --out=hybrid.jsonl",
    "guarded.jsonl": f"record {TARGET} --drafter=ngram --temperature=0.7 --top_k=20 --top_p=0.9 "
    f"--rule=rejection {RECORD} --prompts=sums.jsonl --rows=1 --samples=2 --config=config.toml "
    "--out=guarded.jsonl",
    "report.json": "report dense.jsonl control.jsonl hybrid.jsonl --json",
    "many.jsonl": f"record {NGRAM} {RECORD} --prompts=sums.jsonl --depth=3 --samples=16 "
    "--out=many.jsonl",
    "prior.toml": "report many.jsonl --prior_out=prior.toml",
    "adaptive.jsonl": f"record {NGRAM} {RECORD} --prompts=sums.jsonl --rows=2 --policy=adaptive "
    "--config=adaptive.toml --depth=3 --costs=costs.toml --out=adaptive.jsonl",
    "report_deepspec.json": "report deepspec.jsonl --provenance=provenance.toml --json",
    "report_synthetic.json": "report synthetic.jsonl --json",
    "replay.json": "replay dense.jsonl --costs=costs.toml --json",
    "response.json": f"generate {NGRAM} --thinking --prompts=sums.jsonl --rows=1 --logprobs "
    "--policy=guarded --config=prior.toml --depth=3 --json",
    "bench.json": f"bench {NGRAM} --prompts=sums.jsonl --rows=1 --max_new_tokens=40 --depth=1 "
    "--policy=guarded --json",
    "run": TRAIN,
}

ORIGIN = {
    "harness": "DeepSpec afdfa7c",
    "target_model": "Qwen/Qwen3-4B",
    "draft_checkpoint": "deepseek-ai/dspark_qwen3_4b_block7",
    "thinking_mode": True,
    "recorded_on": "2026-01-01",
    "target_revision": "abc123",
    "draft_revision": "def456",
    "temperature": 0.6,
    "top_k": 20,
    "top_p": 0.95,
    "rule": "rejection",
    "device": "a GPU",
}
CONFIG = """format_version = 1

[speculation]
policy = "guarded"
baseline_proposal_len = 3
min_proposal_len = 2
max_proposal_len = 4
use_entropy_ceiling = false

[speculation.cost]
verify_fixed_us = 800
draft_token_us = 30.5
verify_token_us = 20

[speculation.guard]
window_cycles = 5
pause_below = 1.25
pause_cycles = 3
bypass_below = 0.25
bypass_after_windows = 3
reference_proposal_len = 4
"""
PRIOR = """[speculation]
max_proposal_len = 5

[speculation.acceptance_prior]
format_version = 1
output = 0.75
think = 0.5
output_by_position = [0.8, 0.7]
think_by_position = [0.6, 0.4]
domains = ["maths", "code"]
"""
TRAINING = """format_version = 1

[training]
kind = "dspark"
layers = 1
block_size = 3
feature_layers = [2]
markov_rank = 2
mask_token_id = 350
thinking = "mixed"
max_new_tokens = 24
samples = 2
temperature = 0.5
top_k = 10
top_p = 0.9
decode_batch_size = 2
held_out = 2
steps = 4
batch_size = 2
accumulation = 1
anchors = 8
learning_rate = 0.01
warmup = 0.25
weight_decay = 0.01
max_grad_norm = 2.0
seed = 3
evaluate_every = 4
checkpoint_every = 2
"""


def meridian(*arguments):
    """Runs `python -m meridian_jax` in this process. Returns its status, stdout and stderr."""
    out, err, status = io.StringIO(), io.StringIO(), 0
    argv = ["meridian", *(one.replace(PLACEHOLDER, str(DATA)) for one in arguments)]
    with (
        mock.patch.object(sys, "argv", argv),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            runpy.run_module("meridian_jax", run_name="__main__")
        except SystemExit as stop:
            status = stop.code or 0
    return status, out.getvalue(), err.getvalue()


def device_timings():
    """Returns what `bench --kernels` and `bench --steps` print as JSON, at the toy's sizes."""
    from meridian_jax.measuring import bench_kernels, bench_steps
    from meridian_jax.models import ModelConfig

    config = ModelConfig.from_hf(json.loads((DATA / "qwen3/config.json").read_text()))
    return {
        "bench_kernels.json": bench_kernels([1], vocab_size=128, repeats=2).to_json(),
        "bench_steps.json": bench_steps(config=config, context=8, repeats=2).to_json(),
    }


def signature(function):
    """Returns the signature that a caller of a function, method or class sees, without `self`."""
    if inspect.isclass(function) and inspect.isfunction(function.__init__):
        function = function.__init__  # The metaclass of Flax's modules hides it.
    parameters = [*inspect.signature(function).parameters.values()]
    return inspect.Signature([one for one in parameters if one.name != "self"])


def members(cls):
    """Returns the public attributes that Meridian gives a class, with its annotated fields."""
    found = {}
    for base in reversed(cls.__mro__):
        if base.__module__.partition(".")[0] in PACKAGES:
            found |= dict.fromkeys(inspect.get_annotations(base)) | vars(base)
    return {k: v for k, v in found.items() if not k.startswith("_") or k in SPECIAL_METHODS}


def _parameters(function):
    """Lists parameters in order of position, as "name KIND", then "default" if there is one."""
    return [
        f"{one.name} {one.kind.name}" + " default" * (one.default is not one.empty)
        for one in signature(function).parameters.values()
    ]


def _describe(value):
    if typing.get_origin(value) is typing.Literal:
        return {"choices": typing.get_args(value)}
    if inspect.isclass(value):
        return {key: found for key, found in _describe_class(value).items() if found != {}}
    if callable(value) and not typing.get_origin(value):
        return {"parameters": _parameters(value)}
    return {}


def _describe_class(cls):
    if issubclass(cls, enum.Enum):
        return {"enum": {one.name: one.value for one in cls}}
    if issubclass(cls, Exception):
        bases = [base.__name__ for base in cls.__mro__ if base.__module__ == "builtins"]
        return {"exception": bases[0]}
    fields = getattr(cls, "_fields", [])
    if dataclasses.is_dataclass(cls):
        fields = [one.name for one in dataclasses.fields(cls) if not one.name.startswith("_")]
    others = [name for name in members(cls) if name not in fields]
    methods = [name for name in others if callable(getattr(cls, name, None))]
    is_protocol = typing.Protocol in cls.__bases__
    return ({"protocol": True} if is_protocol else {"parameters": _parameters(cls)}) | {
        "fields": fields,
        "properties": [name for name in others if name not in methods],
        "methods": {name: _parameters(getattr(cls, name)) for name in methods},
    }


def _flags(command):
    """Returns the spellings of each flag: every choice, both booleans, or a value of its type."""
    from absl import flags

    importlib.import_module(f"meridian_jax.cli.{command}").define_flags(
        values := flags.FlagValues()
    )
    examples = {"int": "1", "float": "0.5", "comma separated list of strings": "1,2"}
    found = {}
    for name in sorted(values):
        flag = values[name]
        if flag.boolean:
            found[name] = [f"--{name}", f"--no{name}", f"--{name}=false"]
        else:
            choices = getattr(flag.parser, "enum_values", [examples.get(flag.flag_type(), "text")])
            found[name] = [f"--{name}={choice}" for choice in choices]
    if command == "train":
        found["thinking"] += [f"--thinking={mode}" for mode in ("mixed", "on", "off")]
    return found


def _api():
    exports = {name: importlib.import_module(name).__all__ for name in PACKAGES} | DOCUMENTED
    names = {
        f"{module}:{name}": _describe(getattr(importlib.import_module(module), name))
        for module, exported in exports.items()
        for name in exported
    }
    commands = "generate", "bench", "profile", "record", "report", "replay", "train"
    text = json.dumps({"names": names, "flags": {one: _flags(one) for one in commands}}, indent=1)
    return re.sub(r"\[\n[^\]]*\]", lambda found: json.dumps(json.loads(found[0])), text) + "\n"


def _lines(objects):
    return "".join(json.dumps(one) + "\n" for one in objects)


def _inputs():
    """Returns the files that users write themselves, with every key and few defaults."""
    sums = [f"What is {a} plus {b} cups?" for a, b in zip("793825", "454867", strict=True)]
    passage = "Maybe add them up. Let me see. We have 7 cups and 4 more. So we go on."
    origin = "".join(f"{key} = {json.dumps(value)}\n" for key, value in ORIGIN.items())
    origin = origin.replace('"2026-01-01"', "2026-01-01")
    made_up = {
        "domain": "made_up",
        "phases": ["think", "straddle", "output"],
        "proposal_lengths": [2, 2, 2],
        "accepted_draft_lengths": [1, 2, 0],
        "acceptance_lengths": [2, 3, 1],
    }
    header = {"format_version": 1, "provenance": {"kind": "synthetic", "label": "made up"}}
    return {
        "sums.jsonl": _lines({"turns": [text]} for text in sums),
        "copying.jsonl": _lines({"turns": [text]} for text in (f"{passage} {sums[0]}", sums[1])),
        "config.toml": CONFIG,
        "adaptive.toml": "[speculation]\nmax_proposal_len = 3\n",
        "prior_written.toml": PRIOR + origin,
        "training.toml": TRAINING,
        "fine_tuning.toml": '[training]\ninit = "run"\nthinking = false\n',
        "provenance.toml": f"format_version = 1\ndepth = 7\n{origin}",
        "provenance.json": _lines([{"format_version": 1, "depth": 7, **ORIGIN}]),
        "deepspec.jsonl": _lines(json.loads((DATA / "deepspec_cycles.json").read_text())[:2]),
        "synthetic.jsonl": _lines([header, made_up]),
    }


def _write_samples(folder):
    for name, text in _inputs().items():
        (folder / name).write_text(text)
    for name, command in COMMANDS.items():
        status, out, err = meridian(*command.split())
        assert status == 0, err
        if "out=" not in command:
            (folder / name).write_text(out)
    for name, timings in device_timings().items():
        (folder / name).write_text(_lines([timings]))


def _prune(folder):
    (folder / "many.jsonl").unlink()  # It only gives the prior enough cycles.
    (folder / "run/.lock").unlink(missing_ok=True)
    (folder / "run/curves.svg").unlink()  # Nothing reads it.


def _replace_machine_names(folder):
    costs = tomllib.loads((folder / "costs.toml").read_text())
    for path in folder.rglob("commit_success.txt"):  # Orbax notes the folder's absolute path.
        path.write_text(path.read_text().replace(f"{folder.resolve()}/", ""))
    for path in folder.rglob("*"):
        if path.suffix in TEXT_SUFFIXES:
            text = path.read_text().replace(str(DATA), PLACEHOLDER)
            text = text.replace(f'"{costs["setup"]["host"]}"', '"<host>"')
            path.write_text(text.replace(f'"{costs["setup"]["jax"]}"', '"<jax>"'))


def main():
    changed = ["git", "diff", "--quiet", "c62cf52", "--", "meridian_jax", "pallas_kernels"]
    if subprocess.run(changed, cwd=DATA.parent.parent).returncode:
        sys.exit("The packages differ from commit c62cf52, so these would not be its files.")
    (HERE / "api.json").write_text(_api())
    with tempfile.TemporaryDirectory() as name, contextlib.chdir(name):
        _write_samples(Path(name))
        _prune(Path(name))
        _replace_machine_names(Path(name))
        shutil.rmtree(HERE / "run", ignore_errors=True)
        shutil.copytree(name, HERE, dirs_exist_ok=True)


if __name__ == "__main__":
    main()
