"""Converts text and chat messages to token ids and back, with transformers' tokenizer."""

import datetime
import functools
import itertools
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from meridian_jax.defaults import DATE
from meridian_jax.errors import InputError, check_int, error_context
from meridian_jax.models.hub.chat_template import (
    ChatTemplate,
    check_template_options,
    continues_text,
    processor_template,
    texts_of,
)
from meridian_jax.models.hub.chat_template import Message as Message
from meridian_jax.models.hub.checkpoint import Checkpoint

# Gemma 4 writes "thought" and a newline after its opening marker. It has no other channel, so the
# marker alone opens the span, and the channel's name does not count as part of the answer.
THINK_TAGS, GEMMA_CHANNEL = ("<think>", "</think>"), ("<|channel>", "<channel|>")

_TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model")
_LOOKS_SPECIAL = re.compile(r"<\|\w+\|>")
# Cutting a text changes only the tokens near the cut, so it adds far fewer tokens than this.
_CUT_MARGIN = 1024
# A round trip of this text checks that spaces survive. A tokenizer may normalize the text or lack
# its letters, but it must not join the words, either directly or with a raw space marker.
_ROUND_TRIP_TEXT, _JOINED = "one two", re.compile("one[Ġ▁]?two", re.IGNORECASE)
# A byte-level vocabulary writes the unprintable bytes as the characters from U+0100 on, and every
# other byte as its Latin-1 character. SentencePiece has a token such as <0x0A> for each byte.
_BYTE_OF = (*range(256), *range(33), *range(127, 161), 173)
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")


class Encoded(NamedTuple):
    """A tokenized prompt.

    Attributes:
      ids: The token ids of the whole prompt.
      opening: The token ids at the prompt's end that open the response, such as a chat template's
        generation prompt. They show whether the response starts in the thinking phase.
    """

    ids: tuple[int, ...]
    opening: tuple[int, ...]


class Tokenizer:
    """A checkpoint's tokenizer, chat template and stop tokens.

    Args:
      checkpoint: The checkpoint whose tokenizer files to open.

    Attributes:
      name: The checkpoint's Hub id or folder.
      vocabulary: The id of each token, keyed by the token's string.
      added_tokens: The text of each added token, special or not, by id.
      decode_short: A memoized `decode`, for a tuple of a few ids.
      stop_ids: The ids of the end-of-sequence tokens: the generation config's and the tokenizer's.

    Raises:
      InputError: If the tokenizer is missing, does not load, or drops spaces.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.name = checkpoint.name
        self._hf = _open(checkpoint)
        if self._hf.chat_template is None:
            self._hf.chat_template = processor_template(checkpoint)
        self.vocabulary: dict[str, int] = self._hf.get_vocab()
        added = self._hf.added_tokens_decoder.items()
        self.added_tokens: dict[int, str] = {i: token.content for i, token in added}
        self._special = {i: token.content for i, token in added if token.special}
        self.decode_short = functools.lru_cache(1 << 17)(self.decode)
        self.stop_ids = self._stop_ids(checkpoint)

    @property
    def has_chat_template(self) -> bool:
        """True if the tokenizer has a chat template, which most base models lack."""
        return self._hf.chat_template is not None

    @functools.cached_property
    def bos(self) -> str:
        """The BOS token's text, if plain text or the chat template starts with it; else ""."""
        token = self._hf.bos_token or ""
        is_added = self._encode("", add_special_tokens=True)[:1] == (self._hf.bos_token_id,)
        # ChatML models may name as BOS the token that opens every message.
        chat = self.try_render([{"role": "user", "content": "Hello"}])
        return token if is_added or (chat.startswith(token) and chat.count(token) == 1) else ""

    def try_render(self, messages: Sequence[Message]) -> str:
        """Returns the text of a chat's prompt, or "" if no chat template can render it."""
        try:
            template = ChatTemplate(self.name, self._hf, date=DATE, tools=None, variables={})
        except InputError:
            return ""
        return template.try_render(messages)

    def template_mentions(self, text: str) -> bool:
        """Returns whether `text` occurs in the source of any of the tokenizer's chat templates."""
        source = self._hf.chat_template or ""
        return any(
            text in one for one in (source.values() if isinstance(source, dict) else [source])
        )

    @functools.cached_property
    def think_markers(self) -> tuple[str, str] | None:
        """The texts that open and close the model's thinking, or None if it has no known ones.

        They must be mentioned by the chat template or be tokens, and the first counts for more.
        """

        def evidence(markers: tuple[str, str]) -> tuple[bool, bool]:
            are_tokens = all(marker in self.vocabulary for marker in markers)
            return any(map(self.template_mentions, markers)), are_tokens

        best = max(THINK_TAGS, GEMMA_CHANNEL, key=evidence)
        return best if any(evidence(best)) else None

    @functools.cached_property
    def token_bytes(self) -> Sequence[bytes]:
        """The UTF-8 bytes that each token id spells in a text, which may be part of a letter."""
        pieces = [b""] * (max(self.vocabulary.values()) + 1)
        is_byte_level = self._hf.convert_tokens_to_string(["a", "Ġb"]) == "a b"
        spell = _byte_level_bytes if is_byte_level else _sentencepiece_bytes
        for token, index in self.vocabulary.items():
            pieces[index] = spell(token)
        if is_byte_level:  # Added tokens are stored as plain text.
            for index, added in self._hf.added_tokens_decoder.items():
                pieces[index] = added.content.encode()
        return pieces

    def encode(self, text: str) -> tuple[int, ...]:
        """Returns the token ids of `text`, without adding special tokens such as BOS."""
        return self._encode(text, add_special_tokens=False)

    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text of `ids`, with special tokens included and spaces left as they are."""
        return self._hf.decode(list(ids), clean_up_tokenization_spaces=False)

    def plain_prompt(self, text: str, *, context_length: int | None = None) -> Encoded:
        """Tokenizes a completion prompt, with no chat template but with any BOS token added.

        Raises:
          InputError: If the text is far too long for `context_length` tokens.
        """
        self._refuse_far_too_long(text, context_length)
        return self.ids_prompt(self._encode(text, add_special_tokens=True))

    def ids_prompt(self, ids: Sequence[int]) -> Encoded:
        """Makes a prompt from token ids. Its `opening` runs from the last special token on.

        If there is no special token, the `opening` is the whole prompt.
        """
        self._warn_of_ends(ids)
        specials = (i for i, token in enumerate(ids) if token in self._special)
        return Encoded(tuple(ids), tuple(ids[max(specials, default=0) :]))

    def chat_prompt(
        self,
        messages: Sequence[Message],
        *,
        thinking: bool | None,
        date: datetime.date,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        context_length: int | None = None,
    ) -> Encoded:
        """Applies the chat template and tokenizes the result, with a warning for each likely slip.

        If the last message is the assistant's text, the response continues it, as in transformers'
        text generation pipeline. Otherwise the template's generation prompt opens a new message.

        Args:
          messages: The conversation, as mappings with a "role" and a "content". The template gets
            them as they are, with any tool calls, null content or lists of text parts.
          thinking: The template's `enable_thinking` variable. None leaves the template's default.
          date: The date that the template sees as today's, which makes the prompt reproducible.
          tools: The JSON schemas of the tools that the model may call.
          chat_template_kwargs: Further variables of the template, such as `documents`.
          context_length: If given, a prompt with far more tokens is refused before it is tokenized
            whole.

        Returns:
          The tokenized prompt, whose `opening` is the generation prompt or the continued message.

        Raises:
          InputError: If the chat template is missing, is empty or fails, a variable is reserved or
            contradicts `thinking`, or the prompt is far too long.
        """
        check_template_options(tools, chat_template_kwargs)
        variables = dict(chat_template_kwargs or {})
        if thinking is not None and variables.setdefault("enable_thinking", thinking) != thinking:
            raise InputError("thinking contradicts enable_thinking in chat_template_kwargs")
        template = ChatTemplate(self.name, self._hf, date=date, tools=tools, variables=variables)
        text = template.render(messages)
        _check_unicode(text)
        self._refuse_far_too_long(text, context_length)
        ids = template.tokenize(messages)
        # A model that cannot think needs no switch, and a run checks "off" by what is rendered.
        if self.think_markers is None or variables.get("enable_thinking") is False:
            variables.pop("enable_thinking", None)
        self._warn_of_template(template, [*variables, *(["tools"] if tools else [])], ids)
        self._warn_of_special_tokens(messages, ids)
        self._warn_of_ends(ids)
        template.warn_of_lost_text(messages)
        return Encoded(ids, self.encode(template.opening(messages, text, self._special.values())))

    def thinking_switch(
        self,
        messages: Sequence[Message],
        *,
        thinking: bool | None,
        date: datetime.date,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> bool | None:
        """Returns whether a chat is rendered with thinking on. The arguments are `chat_prompt`'s.

        The result is None if `enable_thinking` makes no difference to the rendered prompt. With
        thinking off, a prefilled answer counts as off if the switch acts on the generation prompt,
        whose place that answer takes.
        """

        def rendered(chat: Sequence[Message] = messages, /, **switch: bool) -> str:
            variables = {**(chat_template_kwargs or {}), **switch}
            template = ChatTemplate(
                self.name, self._hf, date=date, tools=tools, variables=variables
            )
            return template.try_render(chat)

        if not self.template_mentions("enable_thinking"):
            return None
        if (off := rendered(enable_thinking=False)) != rendered(enable_thinking=True):
            return rendered() != off if thinking is None else bool(thinking)
        if thinking or not continues_text(messages) or not (earlier := messages[:-1]):
            return None
        off = rendered(earlier, enable_thinking=False)
        is_off = thinking is not None or rendered(earlier) == off
        return False if is_off and off != rendered(earlier, enable_thinking=True) else None

    def check_same_as(self, target: "Tokenizer") -> None:
        """Raises `InputError` unless this drafter's tokenizer has the vocabulary of `target`."""
        ours, theirs = (sorted((i, t) for t, i in x.vocabulary.items()) for x in (self, target))
        for mine, other in itertools.zip_longest(ours, theirs):
            if mine != other:
                raise InputError(
                    f"the drafter {self.name} has another tokenizer than the target {target.name}: "
                    f"its {len(ours)} tokens have {mine} where the target's {len(theirs)} "
                    f"have {other}"
                )

    def _encode(self, text: str, *, add_special_tokens: bool) -> tuple[int, ...]:
        _check_unicode(text)
        return tuple(self._hf.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def _refuse_far_too_long(self, text: str, context_length: int | None) -> None:
        """Tokenizes prefixes of doubling length, and refuses the text once one cannot fit."""
        if context_length is None:
            return
        most = context_length + _CUT_MARGIN
        length = 4 * most
        while length < len(text):
            if (count := len(self.encode(text[:length]))) > most:
                raise InputError(
                    f"its first {length:,} characters alone are {count:,} tokens, which leave no "
                    f"room in a context of {context_length}"
                )
            length *= 2

    def _warn_of_template(
        self, template: ChatTemplate, variables: Sequence[str], ids: Sequence[int]
    ) -> None:
        """Warns if the template ignores a variable, or does not suit the special tokens."""
        slips = [
            f"does not read {x}, so it has no effect" for x in variables if not template.reads(x)
        ]
        markup = _LOOKS_SPECIAL.findall(template.markup())
        if unknown := [token for token in markup if token not in self.vocabulary]:
            slips.append(
                f"writes {unknown[0]}, which is not a token of its tokenizer; the template may be "
                "another model's"
            )
        ends = [token for token in self.encode(template.end_of_turn()) if token in self._special]
        if ends and not set(ends) & set(self.stop_ids):
            slips.append(
                f"ends a turn with {self._special[ends[0]]}, which is not an end-of-sequence "
                f"token, so a response may run on; add {ends[0]} to eos_token_id in "
                "generation_config.json"
            )
        bos = self._hf.bos_token_id
        if self._encode("", add_special_tokens=True)[:1] == (bos,) and bos not in ids[:1]:
            slips.append(f"leaves out the BOS token {self._hf.bos_token}, which plain text gets")
        for slip in slips:
            warnings.warn(f"the chat template of {self.name} {slip}", stacklevel=2)

    def _warn_of_special_tokens(self, messages: Sequence[Message], ids: Sequence[int]) -> None:
        """Warns if a user's text spells a special token, as one that is templated twice does."""
        used = [self._special[token] for token in dict.fromkeys(ids) if token in self._special]
        asked = (message for message in messages if message.get("role") != "assistant")
        texts = [text for message in asked for text in texts_of(message)]
        if typed := next((token for token in used if any(token in text for text in texts)), None):
            warnings.warn(
                f"a message holds the special token {typed}. If the text already has the chat "
                "template applied, turn chat off so that it is not applied twice",
                stacklevel=2,
            )

    def _warn_of_ends(self, ids: Sequence[int]) -> None:
        """Warns if a prompt starts with two BOS tokens, or ends with an end-of-sequence token."""
        bos = self._hf.bos_token_id
        if tuple(ids[:2]) == (bos, bos):
            warnings.warn(
                f"the prompt starts with the BOS token {self._hf.bos_token} twice; the tokenizer "
                "or the chat template adds one, so leave it out of the text",
                stacklevel=2,
            )
        for token in reversed(ids[1:][-3:]):
            if token in self.stop_ids and token in self._special:
                warnings.warn(
                    f"the prompt ends with the end-of-sequence token {self._special[token]}, so "
                    "the model may start an unrelated text; a chat needs its generation prompt",
                    stacklevel=2,
                )
            if token not in self._whitespace:
                break

    @functools.cached_property
    def _whitespace(self) -> set[int]:
        return {token for text in (" ", "\n", "\n\n") for token in self.encode(text)}

    def _stop_ids(self, checkpoint: Checkpoint) -> tuple[int, ...]:
        listed, own = checkpoint.generation["eos_token_id"], self._hf.eos_token_id
        ids = listed if isinstance(listed, list) else [] if listed is None else [listed]
        vocab_size = checkpoint.config.vocab_size
        for token in ids:
            check_int(f"{self.name}: eos_token_id", token, 0, vocab_size - 1)
        # A tokenizer class may append a default EOS token, which the model cannot produce.
        adds_own = own is not None and own not in ids and own < vocab_size
        return (*ids, own) if adds_own else tuple(ids)


def _byte_level_bytes(token: str) -> bytes:
    return (token if token.isascii() else token.translate(_BYTE_OF)).encode("latin-1", "replace")


def _sentencepiece_bytes(token: str) -> bytes:
    byte = _BYTE_TOKEN.fullmatch(token)
    return bytes.fromhex(byte[1]) if byte else token.replace("▁", " ").encode()


def _check_unicode(text: str) -> None:
    with error_context("the text is not valid Unicode"):
        text.encode()


def _open(checkpoint: Checkpoint) -> Any:
    """Returns transformers' tokenizer for a checkpoint, checked by a round trip to keep spaces.

    Some releases of transformers rebuild every tokenizer that is labelled `LlamaTokenizer` as
    SentencePiece, which drops the spaces of a byte-level one (transformers issue 45488). Such a
    tokenizer is opened as its tokenizer.json defines it, which is what later releases do.
    """
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # "PyTorch was not found"
    import transformers  # The import takes seconds, so it waits until a tokenizer is needed.

    name, folder = checkpoint.name, checkpoint.folder
    if not any((folder / file).exists() for file in _TOKENIZER_FILES):
        raise InputError(f"{name} has no tokenizer.json")
    as_defined = [transformers.TokenizersBackend] if (folder / "tokenizer.json").exists() else []
    for loader in (transformers.AutoTokenizer, *as_defined):
        try:
            tokenizer = loader.from_pretrained(folder, trust_remote_code=False)
            ids = tokenizer.encode(_ROUND_TRIP_TEXT, add_special_tokens=False)
            decoded = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        except Exception as error:  # The tokenizers library raises plain `Exception`.
            raise InputError(f"{name}: the tokenizer does not load: {error}") from error
        if not _JOINED.search(decoded):
            return tokenizer
    raise InputError(
        f"{name}: the tokenizer drops spaces under transformers {transformers.__version__}: "
        f"{_ROUND_TRIP_TEXT!r} comes back as {decoded!r}. It needs a tokenizer.json whose "
        "pre_tokenizer and decoder fit its vocabulary, such as ByteLevel for a byte-level one; "
        "take that file from the original checkpoint"
    )
