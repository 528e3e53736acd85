"""A run that scores a drafter on stored responses, and decodes nothing."""

import dataclasses
import re
from collections.abc import Collection, Sequence

from meridian_jax.decoding.core import rules
from meridian_jax.decoding.core.random_keys import request_key
from meridian_jax.decoding.core.slots import Request
from meridian_jax.decoding.core.state import Weights
from meridian_jax.decoding.core.teacher_forcing import ScriptedTarget
from meridian_jax.decoding.loading.model_pair import ModelPair
from meridian_jax.decoding.options import Options
from meridian_jax.decoding.runtime.job import Job
from meridian_jax.decoding.runtime.programs import Programs
from meridian_jax.decoding.runtime.requests import checked_ids, make_requests
from meridian_jax.decoding.runtime.scoring_programs import ScoringPrograms
from meridian_jax.drafters.cross_tokenizer.markup import end_of_turn_id
from meridian_jax.drafters.protocol import feature_layers
from meridian_jax.errors import InputError, error_context
from meridian_jax.limits import MAX_DEPTH
from meridian_jax.models.hub.tokenizer import GEMMA_CHANNEL, THINK_TAGS, Tokenizer
from meridian_jax.prompts.prompt import Prompt
from meridian_jax.prompts.responses import StoredResponse


class ScoringJob(Job):
    """A `Job` whose responses are given. Their cycles are those of the drafter on that text.

    Args:
      pair: The target and the drafter.
      stored: The responses, each with its prompt.
      options: The options under which they were written, and the depth policy.
      seeded: Whether this seed and these ids give the responses, under `coupled` or greedily.
      dense: Whether to ask for a proposal at every position.

    Attributes:
      stored: Each request's response, with its token ids.
      seeded: As given.

    Raises:
      InputError: If a response is empty, has an invalid id or overflows the context, or the run has
        a mesh, or has trees under `rejection`.
    """

    def __init__(
        self,
        pair: ModelPair,
        stored: Sequence[StoredResponse],
        options: Options,
        *,
        seeded: bool,
        dense: bool = False,
    ) -> None:
        self.stored, self.seeded = tokenize_responses(pair, stored, options), seeded
        self._scoring: ScoringPrograms | None = None
        if pair.mesh is not None:
            raise InputError("scoring stored responses on a mesh is not implemented; use shards")
        super().__init__(pair, (), options, dense=dense)
        if self.plan.tree_size and options.acceptance_rule == rules.REJECTION:
            raise InputError(
                "a sampling drafter's trees can be scored only on greedy responses, or on a trace "
                "that was recorded under the coupled rule"
            )

    def unexpected_tokens(self, request: Request) -> int | None:
        """Returns how many tokens the target would not have written, or None if it did not run."""
        return None if self._scoring is None else self._scoring.unexpected.get(request)

    def _make_requests(self, prompts: Sequence[Prompt]) -> dict[Request, Prompt]:
        return {request: one.prompt for request, one in self.stored.items()}

    def _runs_target(self, requests: Collection[Request]) -> bool:
        """Returns whether scoring needs more from the target than the stored responses hold."""
        return (
            bool(feature_layers(self._pair.shapes().drafter))
            or self.options.acceptance_rule == rules.REJECTION
            or not all(self.stored[one].entropy and self.stored[one].support for one in requests)
        )

    def _check_memory(self) -> None:
        # If the target is loaded at all, it takes one response at a time.
        target_rows = int(self._pair.shares_weights or self._runs_target(self.requests))
        self._pair.check_memory(*self._shape(self.requests), target_rows=target_rows)

    def _programs(self, requests: Collection[Request], *, streaming: bool) -> Programs:
        pair, runs_target = self._pair, self._runs_target(requests)
        weights = (
            pair.weights() if runs_target else Weights(ScriptedTarget(0), pair.drafter_alone())
        )
        width = len(feature_layers(weights.drafter)) * pair.checkpoint.config.hidden_size
        batch, capacity = self._shape(requests)
        self._scoring = ScoringPrograms(
            weights,
            self.plan,
            self._sampling.sampler(),
            self.stored,
            target=ScriptedTarget(width),
            runs_target=runs_target,
            seeded=self.seeded,
            batch=batch,
            capacity=capacity,
            processing=self._processing,
        )
        return self._scoring


def tokenize_responses(
    pair: ModelPair, stored: Sequence[StoredResponse], options: Options
) -> dict[Request, StoredResponse]:
    """Makes a request for each response, and returns it with the response's checked token ids.

    A response that stopped gets a stop token if it lacks one. One that is longer than
    `max_new_tokens` is cut there.
    """
    found, tokenizer, context = {}, pair.tokenizer, pair.checkpoint.config.context_length
    stop_ids, end_of_turn = (
        () if options.ignore_eos else tokenizer.stop_ids,
        end_of_turn_id(tokenizer),
    )
    for one in stored:
        [request] = make_requests(pair, [one.prompt], options)
        with error_context(one.source):
            ids = one.token_ids
            if ids is None:
                ids = tokenizer.encode(_as_written(one, tokenizer, request))
            ids = checked_ids(pair, ids)
            is_open = one.stopped and stop_ids and ids[-1] not in stop_ids
            if is_open and not any(stop in tokenizer.decode(ids) for stop in options.stop_strings):
                ids += () if end_of_turn is None else (end_of_turn,)
            ids = ids[: options.max_new_tokens]
            if (end := len(request.prompt) + len(ids)) > context:
                raise InputError(f"with its prompt it has {end} tokens, in a context of {context}")
        # Before a stop token, a live run would have had room for a whole proposal.
        limit = min(request.limit, end + (MAX_DEPTH + 1) * (ids[-1] in stop_ids))
        key = request_key(options.seed, request.id, one.sample)
        request = dataclasses.replace(request, sample=one.sample, key=key, limit=limit)
        found[request] = dataclasses.replace(one, token_ids=ids)
    return found


def _as_written(response: StoredResponse, tokenizer: Tokenizer, request: Request) -> str:
    """Returns a response's text as the model wrote it, with its reasoning between the markers."""
    start, end = markers = tokenizer.think_markers or THINK_TAGS
    label, gap = ("thought\n", "") if markers == GEMMA_CHANNEL else ("\n", "\n\n")
    text = response.text
    if response.reasoning.strip():
        answer = f"\n{end}{gap}{text.lstrip()}" if text.strip() or response.stopped else ""
        text = f"{start}{label}{response.reasoning.strip()}{answer}"
    # The generation prompt may already hold the opening marker, or a whole empty think span.
    _, found, rest = tokenizer.decode(request.opening).partition(start)
    given = rf"\s*{re.escape(start)}\s*" + rf"{re.escape(end)}\s*" * (end in rest)
    return re.sub(f"^{given}", "", text) if found else text
