"""Train a DSpark or DFlash drafter on the target's own responses. Run it again to resume.

Example: meridian train --target=Qwen/Qwen3-4B --thinking --prompts=maths.jsonl --out=drafter
"""

import dataclasses
import json
import shlex
import sys
from typing import Any, get_args

from absl import flags

from meridian_jax.cli import decoding_flags, device_flags
from meridian_jax.decoding import Decoder
from meridian_jax.decoding.pair import DEFAULT_TARGET, DTypeName
from meridian_jax.errors import InputError
from meridian_jax.training import NonFiniteLossError, TrainingConfig, train

_SETTINGS = dataclasses.fields(TrainingConfig)


class _Thinking(flags.BooleanParser):
    """As in the other commands, but it may also be mixed."""

    def parse(self, argument: Any) -> Any:
        named = {"mixed": "mixed", "on": True, "off": False}
        return named[argument] if argument in named else super().parse(argument)


def define_flags(values: flags.FlagValues) -> None:
    """Adds this command's flags, and one for each setting."""
    where: dict[str, Any] = {"flag_values": values, "module_name": "Training"}
    flags.DEFINE_string("target", DEFAULT_TARGET, "Hub id or folder.", **where)
    flags.DEFINE_enum("dtype", "bfloat16", get_args(DTypeName), "The target's.", **where)
    flags.DEFINE_multi_string("prompts", [], "Files, separated by commas.", **where)
    flags.DEFINE_integer("rows", None, "Take only this many from the start of each.", **where)
    flags.DEFINE_string("out", None, "The folder to train in, or to resume.", **where)
    flags.DEFINE_string("config", None, "A TOML file of settings. Flags override it.", **where)
    flags.DEFINE_bool("json", False, "Print the curves as one JSON object.", **where)
    device_flags.define(values)
    for field in _SETTINGS:
        described: tuple[str, Any, str] = field.name, field.default, field.metadata["help"]
        kinds: Any = get_args(field.type) or [field.type]
        if field.name == "thinking":
            parsing: tuple[Any, Any] = _Thinking(), flags.ArgumentSerializer()
            flags.DEFINE_flag(flags.Flag(*parsing, *described, boolean=True), **where)
        elif field.name == "feature_layers":
            flags.DEFINE_list(*described, **where)
        else:
            numeric = {int: flags.DEFINE_integer, float: flags.DEFINE_float}
            numeric.get(kinds[0], flags.DEFINE_string)(*described, **where)  # type: ignore[operator]


def run(values: flags.FlagValues) -> int:
    """1 means that the loss stopped being finite."""
    if not values.out or not values.prompts:
        raise InputError("name the prompts and a folder: --prompts=FILE --out=FOLDER")
    given = {f.name: values[f.name].value for f in _SETTINGS if values[f.name].present}
    if "feature_layers" in given:
        given["feature_layers"] = decoding_flags.integers(values, "feature_layers")
    prompts = decoding_flags.prompt_files(values)
    decoder = Decoder(values.target, "none", dtype=values.dtype, mesh=device_flags.mesh(values))
    try:
        history = train(decoder, prompts, values.out, values.config, progress=True, **given)
    except NonFiniteLossError as error:
        print(f"meridian: {error}", file=sys.stderr)
        return 1
    print(json.dumps(history.to_json()) if values.json else history)
    mode = {True: ["--thinking"], False: ["--nothinking"]}.get(values.thinking, [])
    use = shlex.join([f"--target={values.target}", f"--drafter={values.out}", *mode])
    print(f"Next: meridian generate {use} --prompt=TEXT", file=sys.stderr)
    return 0
