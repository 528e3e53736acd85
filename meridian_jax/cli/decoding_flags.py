"""The flags of every command that decodes, and the objects that they describe."""

import dataclasses
import datetime
import functools
from typing import Any, get_args

from absl import flags

from meridian_jax.cli import device_flags
from meridian_jax.decoding import Decoder, Options
from meridian_jax.decoding.options import RuleName
from meridian_jax.decoding.pair import DEFAULT_TARGET, DTypeName
from meridian_jax.errors import InputError, check_int, naming
from meridian_jax.prompt_files import read_prompts
from meridian_jax.prompts import Prompt
from meridian_jax.scheduler.config import PolicyName
from pallas_kernels import Backend


def define(values: flags.FlagValues) -> None:
    """Adds the flags. Those named after a field of `Options` share its default."""
    text, texts, integer, number, boolean, choice = (
        functools.partial(definer, flag_values=values, module_name="Decoding")
        for definer in (
            flags.DEFINE_string,
            flags.DEFINE_multi_string,
            flags.DEFINE_integer,
            flags.DEFINE_float,
            flags.DEFINE_bool,
            flags.DEFINE_enum,
        )
    )
    text("target", DEFAULT_TARGET, "Hub id or folder.")
    text(
        "drafter",
        "auto",
        "none, ngram, or the hub id or folder of a smaller model, DSpark, DFlash or EAGLE-3. "
        "ngram+ before a model copies long matches first, and :int8 after it rounds its weights. "
        "auto is SmolLM2-135M-Instruct for the default target, with both on a CPU, and ngram for "
        "any other.",
    )
    choice("dtype", "bfloat16", get_args(DTypeName), "Of the weights and the cache.")

    device_flags.define(values)

    texts("prompt", [], "One text.")
    texts("prompts", [], "Files, separated by commas: .jsonl, .json, .csv or .txt.")
    integer("rows", None, "Take only this many prompts from the start of each file.")
    boolean("chat", Options.chat, "Send text as a user's message, if there is a chat template.")
    boolean("thinking", None, "The template's enable_thinking. By default it decides.")
    text("date", Options.date.isoformat(), "What the template reads as today.")
    text("think_start", None, "With --think_end, the text that opens thinking, if not <think>.")
    text("think_end", None, "The text that closes it.")

    integer("max_new_tokens", Options.max_new_tokens, "The budget of each response.")
    texts("stop", [], "End at this text.")
    integer("seed", Options.seed, "With a prompt's id, it keys the random stream.")
    number("temperature", None, "0 is greedy. By default, the checkpoint's.")
    integer("top_k", None, "0 is off. By default, the checkpoint's.")
    number("top_p", None, "1 is off. By default, the checkpoint's.")
    integer("batch_size", Options.batch_size, "Responses decoded together.")

    text(
        "config",
        None,
        "A TOML file of scheduler settings, or a packaged one's name. Flags override it.",
    )
    choice("policy", None, get_args(PolicyName), "How to choose depth. By default, adaptive.")
    text("costs", None, "The cost table for adaptive. By default it is profiled once, and kept.")
    integer(
        "depth",
        None,
        "The baseline depth. By default 7; 1 for the default pair on a CPU, unless adaptive.",
    )
    choice("rule", Options.rule, get_args(RuleName), "How drafts are verified when sampling.")
    boolean("strict", Options.strict, "Give every pass one shape: slower, but no near tie flips.")
    choice("backend", Options.backend, get_args(Backend), "The implementation of verification.")
    boolean("json", False, "Print one JSON object a line, and all else on standard error.")


def prompts(values: flags.FlagValues) -> list[Prompt]:
    """The prompts of --prompt or --prompts."""
    if bool(values.prompt) == bool(values.prompts):
        raise InputError("give either --prompt=TEXT or --prompts=FILE")
    if values.prompts:
        return prompt_files(values)
    with naming("--prompt"):
        return [Prompt(text) for text in values.prompt]


def prompt_files(values: flags.FlagValues) -> list[Prompt]:
    """The first --rows of each of --prompts."""
    if values.rows is not None:
        check_int("--rows", values.rows, 1)
    paths = [path for listed in values.prompts for path in listed.split(",") if path]
    if not paths:
        raise InputError("--prompts names no file")
    return [prompt for path in paths for prompt in read_prompts(path)[: values.rows]]


def integers(values: flags.FlagValues, name: str) -> list[int] | None:
    """The value of a flag that lists integers."""
    with naming(f"--{name}"):
        return None if (items := values[name].value) is None else [int(item) for item in items]


def fields(values: flags.FlagValues) -> dict[str, Any]:
    """The flags that are named after a field of `Options`."""
    names = [field.name for field in dataclasses.fields(Options) if field.name in values]
    return {name: values[name].value for name in names}


def options(values: flags.FlagValues) -> dict[str, Any]:
    """The keyword arguments of `Options`, checked."""
    keywords = fields(values)
    with naming("--date"):
        keywords["date"] = datetime.date.fromisoformat(values.date)
    markers = values.think_start, values.think_end
    if markers.count(None) == 1:
        raise InputError("--think_start and --think_end go together")
    keywords["markers"] = None if None in markers else markers
    Options(**keywords)
    return keywords


def decoder(values: flags.FlagValues) -> Decoder:
    """The models, opened but not loaded."""
    return Decoder(
        values.target, values.drafter, dtype=values.dtype, mesh=device_flags.mesh(values)
    )
