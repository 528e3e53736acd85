"""The loader of a draft model: an ordinary language model, with any tokenizer."""

import dataclasses
from typing import ClassVar, Self

import jax

from meridian_jax.devices import memory
from meridian_jax.drafters.cross_tokenizer.matching import match_tokens
from meridian_jax.drafters.cross_tokenizer.spelling import ByteVocabulary
from meridian_jax.drafters.cross_tokenizer.text_drafter import TextDrafter
from meridian_jax.drafters.cross_tokenizer.translator import CAPACITY_FACTOR, Translator
from meridian_jax.drafters.hybrid import HybridDrafter
from meridian_jax.drafters.loaders.protocol import DrafterMemory, LoadingTarget
from meridian_jax.drafters.model import ModelDrafter
from meridian_jax.drafters.protocol import Drafter
from meridian_jax.drafters.token_map import TokenMap
from meridian_jax.models import Checkpoint, LanguageModel, Tokenizer
from meridian_jax.models.config import Json
from meridian_jax.models.hub.files import Files
from meridian_jax.ops import Quantization, WeightFormat
from meridian_jax.provenance import MAPPED, TEXT

LOOKUP_FIRST, SELF = "ngram+", "self"


@dataclasses.dataclass(frozen=True)
class LanguageModelLoader:
    """A `DrafterLoader` for a `ModelDrafter` or a `TextDrafter`, or a `HybridDrafter` around one.

    Attributes:
      checkpoint: The draft model's files.
      lookup_first: Whether an n-gram lookup drafts in place of the model where the text repeats.
      quantization: The format of the model's matrices, unless they keep the target's dtype.
      is_self: Whether the user named the target as `self`, and not by its hub id or folder.
      token_map: The model's id for each of the target's, if a few added tokens differ.
      translator: The way between the two tokenizers, if they differ by more.
    """

    checkpoint: Checkpoint
    lookup_first: bool = False
    quantization: Quantization | None = None
    is_self: bool = False
    token_map: TokenMap | None = dataclasses.field(default=None, compare=False)
    translator: Translator | None = None
    block_size: ClassVar[None] = None
    trained_thinking: ClassVar[None] = None

    @staticmethod
    def recognizes(config: Json) -> bool:
        """Returns True for any config.json. `open` refuses an unknown architecture by name."""
        return True

    @classmethod
    def open(cls, files: Files, lookup_first: bool, quantization: Quantization | None) -> Self:
        """Reads the model's configs, and none of its weights."""
        return cls(Checkpoint.open(files), lookup_first, quantization)

    @property
    def name(self) -> str:
        """The value of `--drafter` that opens the same drafter again."""
        return LOOKUP_FIRST * self.lookup_first + self._model_name

    @property
    def revision(self) -> str | None:
        """The hub commit of the model's checkpoint, if it is known."""
        return self.checkpoint.revision

    @property
    def deterministic(self) -> bool:
        """True for a model that drafts through text, since it does so greedily."""
        return self.translator is not None

    @property
    def draft_tokenizer(self) -> str | None:
        """`mapped` or `text`, for provenance, if the model's tokenizer is not the target's."""
        return TEXT if self.translator else MAPPED if self.token_map else None

    def check_fits(self, target: Checkpoint, tokenizer: Tokenizer) -> None:
        """Does nothing, since any language model can draft for any target."""

    def adapted_to(self, target: Checkpoint, tokenizer: Tokenizer) -> Self:
        """Returns a loader whose drafter reads and writes the tokens of the target."""
        if self.checkpoint == target:
            return self
        own, config = Tokenizer(self.checkpoint), self.checkpoint.config
        if own.vocabulary == tokenizer.vocabulary:
            return self
        if token_map := match_tokens(tokenizer, own, target.config.vocab_size):
            return dataclasses.replace(self, token_map=token_map)
        theirs = ByteVocabulary(tokenizer, target.config.vocab_size)
        ours = ByteVocabulary(own, config.vocab_size)
        return dataclasses.replace(self, translator=Translator(theirs, ours, config.context_length))

    def memory(self, target: LoadingTarget) -> DrafterMemory:
        """Returns the size of its KV cache, and of its weights unless they are the target's."""
        config = self.checkpoint.config
        weights = 0 if self.shares_weights(target) else memory.count(config.tensor_shapes())
        each = WeightFormat(target.format.dtype, self.quantization).bytes_per_weight
        slots = CAPACITY_FACTOR if self.translator else 1
        return DrafterMemory(weights * each, config.cache_width * slots)

    def check_weights(self, target: Checkpoint) -> None:
        """Downloads the weights, and checks their names and shapes against the config."""
        self.checkpoint.check_weights()

    def shapes(self, target: LoadingTarget) -> Drafter:
        """Returns what `load` would, with a `jax.ShapeDtypeStruct` for each array."""
        return self._drafter(self.checkpoint.shapes(target.format.dtype, self.quantization))

    def load(self, target: LoadingTarget, model: LanguageModel) -> Drafter:
        """Reads the weights, unless the target `model` already holds them in the same format."""
        if not self.shares_weights(target):
            model = self.checkpoint.load(target.format.dtype, quantization=self.quantization)
        return self._drafter(model)

    def shares_weights(self, target: LoadingTarget) -> bool:
        """Returns whether the model is the target itself, in the same format."""
        same_format = self.quantization == target.format.quantization
        return self.checkpoint == target.checkpoint and same_format and not target.sharded

    def _drafter(self, model: LanguageModel) -> Drafter:
        token_map = jax.device_put(self.token_map)
        drafter: Drafter = ModelDrafter(model, self._model_name, token_map=token_map)
        if self.translator:
            drafter = TextDrafter(model, self.translator, self._model_name)
        return HybridDrafter(drafter) if self.lookup_first else drafter

    @property
    def _model_name(self) -> str:
        source = SELF if self.is_self else self.checkpoint.name
        return f"{source}:{self.quantization}" if self.quantization else source
