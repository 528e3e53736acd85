"""Prompts, and the files that hold them."""

import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from meridian_jax.errors import InputError, check_choice, check_int, naming

Content: TypeAlias = str | Sequence[Mapping[str, Any]] | Sequence[int]

_CONTENT_KEYS = ("turns", "prompt", "question", "messages")


@dataclasses.dataclass(frozen=True)
class Prompt:
    """Text, chat messages or token ids.

    Attributes:
      content: text is one user message, if the model has a chat template.
      id: names its responses and keys their random stream. By default the content does.
      source: the file and line that it came from, for messages.
      domain: the kind of text that a study counts it under: by default, its file's stem.
    """

    content: Content
    id: str | None = None
    source: str | None = dataclasses.field(default=None, compare=False)
    domain: str = dataclasses.field(default="prompts", compare=False)

    def __post_init__(self) -> None:
        content: Any = self.content
        if hasattr(content, "__array__"):
            content = np.asarray(content).tolist()
        if not isinstance(content, str | list | tuple):
            raise InputError(f"a prompt is text, chat messages or token ids, not {content!r:.80}")
        if not content:
            raise InputError("the prompt is empty")
        if not isinstance(content, str):
            if all(isinstance(x, int | np.integer) and not isinstance(x, bool) for x in content):
                content = tuple(map(int, content))
            else:
                content = tuple(map(_checked_message, content))
        if not isinstance(self.id, str | None):
            raise InputError(f"a prompt's id must be text, not {self.id!r}")
        object.__setattr__(self, "content", content)


def read_prompts(path: str | os.PathLike[str]) -> list[Prompt]:
    """Reads JSON Lines (`.jsonl`) or one prompt a line (`.txt`). Blank lines are skipped.

    A prompt's id is its record's `id`, or else the file's stem and its row from 0: `gsm8k:3`.
    """
    path = Path(path)
    with naming(path):
        text = path.read_text(encoding="utf-8-sig")
        check_choice("kind of prompt file", path.suffix.lower(), (".jsonl", ".txt"))
    prompts: list[Prompt] = []
    for number, line in enumerate(text.split("\n"), start=1):
        if line.strip():
            with naming(source := f"{path}, line {number}"):
                record = _parse(line) if path.suffix.lower() == ".jsonl" else {"prompt": line}
                prompts.append(_from_record(record, path.stem, len(prompts), source))
    if not prompts:
        raise InputError(f"{path} holds no prompt")
    return prompts


def starter_prompts(rows: int | None = None) -> list[Prompt]:
    """The built-in prompts in three domains, or the first `rows` of each."""
    if rows is not None:
        check_int("rows", rows, 1)
    paths = sorted((Path(__file__).parent / "starter_prompts").glob("*.txt"))
    return [prompt for path in paths for prompt in read_prompts(path)[:rows]]


def _parse(line: str) -> object:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise InputError(f"not JSON at column {error.colno}: {error.msg}") from error


def _from_record(record: object, stem: str, row: int, source: str) -> Prompt:
    keys = [key for key in _CONTENT_KEYS if isinstance(record, dict) and key in record]
    if not isinstance(record, dict) or len(keys) != 1:
        raise InputError(f"expected an object with exactly one of {', '.join(_CONTENT_KEYS)}")
    content = record[keys[0]]
    if keys == ["turns"]:  # Later turns answer a response that does not exist yet.
        if not (isinstance(content, list) and content and isinstance(content[0], str)):
            raise InputError("turns must be a list of texts")
        content = content[0]
    name = f"{stem}:{row}" if record.get("id") is None else str(record["id"])
    return Prompt(content, name, source, domain=stem)


def _checked_message(message: object) -> Mapping[str, Any]:
    if not isinstance(message, Mapping) or not all(
        isinstance(message.get(key), str) for key in ("role", "content")
    ):
        raise InputError(
            "a prompt that is a list holds token ids, or messages whose 'role' and 'content' are "
            f"text, not {message!r:.80}"
        )
    return message
