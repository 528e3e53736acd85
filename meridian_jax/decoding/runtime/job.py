"""One decoding run, from prompts and options to responses."""

import collections
import dataclasses
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence

from meridian_jax import provenance as origin
from meridian_jax.decoding.core.slots import Request
from meridian_jax.decoding.core.state import Finish
from meridian_jax.decoding.loading.model_pair import ModelPair
from meridian_jax.decoding.options import Options
from meridian_jax.decoding.response import Response
from meridian_jax.decoding.runtime.driver import drive
from meridian_jax.decoding.runtime.planning import make_plan
from meridian_jax.decoding.runtime.processing import (
    closing_marker,
    make_processing,
    recorded_options,
)
from meridian_jax.decoding.runtime.programs import Programs, capacity_for
from meridian_jax.decoding.runtime.requests import make_requests
from meridian_jax.decoding.runtime.stop_strings import StopStrings
from meridian_jax.decoding.runtime.thinking import thinking_modes, warn_if_reopened
from meridian_jax.decoding.runtime.transcript import Transcript, first_turn, has_next_turn
from meridian_jax.limits import TREE_SCRATCH_SLOTS
from meridian_jax.ops import platform
from meridian_jax.prompts.prompt import Content, Prompt, as_prompts
from meridian_jax.scheduler import (
    Fixed,
    MeasuredPrior,
)

_ERRORS = {
    Finish.ERROR: "the target's logits hold NaN or +inf, or are all -inf",
    Finish.DRAFTER_ERROR: "the drafter sampled a token id outside the vocabulary",
}
_STRICT_ON_GPU = (
    "on a GPU, strict gives every forward pass one shape, but a near tie can still flip between "
    "two drafters or policies, since XLA's choice of kernels depends on the program and the context"
)


class Job:
    """One decoding run: it turns prompts into requests, decodes them, and builds their responses.

    The constructor checks the prompts, the options and the memory needed. No weights load and
    nothing compiles until the results are iterated.

    Args:
      pair: The target and the drafter.
      prompts: The prompts, each text, chat messages, token ids or a `Prompt`.
      options: The run's options.
      dense: Whether to ask for a proposal at every position, as recording does. `make_plan` says
        when that is granted.
      learns: Whether a `HostDrafter` is shown each finished response.

    Attributes:
      options: The run's options.
      plan: The static settings that the step compiles for.
      requests: One request for each response, ordered by prompt and then by sample number. Those
        of later turns are not among them, since they depend on the answers.
      prompts: A dict from each request to its `Prompt`.

    Raises:
      InputError: If a prompt or an option is invalid, a prior or a cost table was measured for
        another setup, or the run cannot fit in memory.
    """

    def __init__(
        self,
        pair: ModelPair,
        prompts: Iterable[Prompt | Content],
        options: Options,
        *,
        dense: bool = False,
        learns: bool = True,
    ) -> None:
        pair = pair.for_run(options)
        self._pair, self.options = pair, options
        self._sampling = options.sampling(pair.sampling)
        self._config = options.speculation(pair.default_config(options.policy))
        self.prompts = self._make_requests(as_prompts(prompts))
        self.requests = list(self.prompts)
        batch = options.rows_for(max(len(self.requests), 1))
        self.plan = make_plan(pair, options, self._config, self._sampling, batch=batch, dense=dense)
        self._compile_seconds, self._learns = 0.0, learns
        closing = () if options.thinking_budget is None else closing_marker(pair, self.plan.router)
        self._processing = make_processing(self._sampling, options, closing)
        if self.requests:
            self._check_memory()
        if options.strict and platform.on_gpu():
            warnings.warn(_STRICT_ON_GPU, stacklevel=2)
        self._modes = thinking_modes(pair.tokenizer, self.plan.router, self.prompts, options)
        rule, recorded = options.acceptance_rule.name, recorded_options(options)
        self._provenance = {
            mode: dataclasses.replace(
                pair.provenance(self._sampling, rule, thinking=mode is not False), **recorded
            )
            for mode in set(self._modes.values())
        }
        if isinstance(prior := self._config.acceptance_prior, MeasuredPrior):
            for mode, run in self._provenance.items():
                # Where the prompt leaves it to the model, the prior knows whether the model thinks.
                thinking = prior.provenance.thinking_mode if mode is None else mode
                prior.check_applies_to(dataclasses.replace(run, thinking_mode=thinking))
        if self.plan.policy.max_depth:
            for run in self._provenance.values():
                pair.note_thinking(run.thinking_mode)

    def provenance(self, request: Request) -> origin.Measured:
        """Returns the checkpoints, settings and device to record with the response to `request`."""
        return self._provenance[self._modes[first_turn(request).prompt]]

    def transcripts(
        self, *, streaming: bool, requests: Collection[Request] | None = None, overlap: bool = True
    ) -> Iterator[Transcript]:
        """Loads the weights, compiles the programs, and decodes the requests.

        Args:
          streaming: Whether to return to the host after every step. Stop strings force this.
          requests: The requests to decode in place of this job's: a subset of them, or those of
            another job with the same plan.
          overlap: Whether an accelerator may run the next step while the caller handles a
            transcript. Turn it off to time the cycles of several jobs alternately.

        Yields:
          A request's transcript, every time that the device returns tokens for it.
        """
        waiting = list(self.requests if requests is None else requests)
        while waiting:
            starting, waiting = waiting, []
            yield from self._decode(starting, waiting, streaming=streaming, overlap=overlap)

    def _decode(
        self, requests: list[Request], too_long: list[Request], *, streaming: bool, overlap: bool
    ) -> Iterator[Transcript]:
        """Decodes requests and their later turns. One that outgrows the cache joins `too_long`."""
        stop, capacity = self.options.stop_strings, self._shape(requests)[1]
        # Only the host can find a stop string.
        programs = self._programs(requests, streaming=streaming or bool(stop))
        decode, stop_strings = self._pair.tokenizer.decode_short, StopStrings(stop)

        def next_turn(finished: Transcript) -> Transcript | None:
            if (request := finished.next_request) and self._shape([request])[1] > capacity:
                too_long.append(request)
                return None
            return None if request is None else Transcript(request, decode, stop_strings)

        transcripts = (Transcript(request, decode, stop_strings) for request in requests)
        # Overlap gains nothing on a CPU, where the host and the step share the same cores.
        overlap = overlap and not platform.on_cpu()
        for grown in drive(programs, transcripts, overlap=overlap, next_turn=next_turn):
            self._compile_seconds = programs.compile_seconds
            if (host := self._pair.host_drafter) and self.plan.policy.max_depth:
                host.raise_errors()
                if grown.finished and self._learns:
                    host.learn(grown.request.prompt, grown.token_ids)
            yield grown

    def responses(self, *, streaming: bool = False) -> Iterator[Response]:
        """Decodes the requests, and yields each response once it and all before it have ended."""
        due, complete = collections.deque(self.requests), set[Request]()
        ended = collections.defaultdict[Request, list[Response]](list)
        for transcript in self.transcripts(streaming=streaming):
            if transcript.finished:
                ended[first := first_turn(transcript.request)].append(self.response(transcript))
                if transcript.next_request is None:
                    complete.add(first)
            while due and due[0] in complete:
                yield from ended.pop(due.popleft())

    def pieces(self) -> Iterator[tuple[str, Response | None]]:
        """Streams the text of a job with a batch size of 1.

        Yields:
          For each step, the new text and the finished `Response`, or None until the response ends.
        """
        shown = 0
        for transcript in self.transcripts(streaming=True):
            piece = transcript.text[shown:]
            shown = 0 if transcript.finished else shown + len(piece)
            yield piece, self.response(transcript) if transcript.finished else None

    def response(self, transcript: Transcript) -> Response:
        """Builds the `Response` of a finished transcript, and warns of an error or a lost phase."""
        request, error = transcript.request, None
        if cause := _ERRORS.get(transcript.finish):
            where = f"request {request.id!r}, sample {request.sample}"
            if transcript.finish == Finish.ERROR and self._pair.dtype == "float16":
                cause += "; an activation may have overflowed float16, so try another dtype"
            if transcript.finish == Finish.ERROR and self.options.logits_processors:
                cause += "; a logits processor may have made them so"
            error = f"an error in {where}, at new token {len(transcript.token_ids)}: {cause}"
            warnings.warn(error, RuntimeWarning, stacklevel=2)
        warn_if_reopened(self.plan.router, transcript.token_ids, transcript.token_phases)
        return Response(
            id=request.id,
            sample=request.sample,
            text=transcript.text,
            token_ids=transcript.token_ids,
            finish_reason="error" if error else transcript.finish.name.lower(),  # type: ignore[arg-type]
            error=error,
            logprobs=transcript.logprobs if self.options.logprobs else None,
            entropies=transcript.entropies,
            supports=transcript.supports,
            token_texts=transcript.token_texts,
            token_phases=transcript.token_phases,
            cycles=transcript.cycles,
            prompt_ids=list(request.prompt),
            prefill_seconds=transcript.prefill_seconds,
            compile_seconds=self._compile_seconds,
            provenance=self.provenance(request),
            settings=self.settings,
            top_logprobs=transcript.top_logprobs if self.options.top_logprobs else None,
        )

    @property
    def settings(self) -> dict[str, object]:
        """The run's main options as JSON-ready values, for `Response.settings`."""
        options, config, policy = self.options, self._config, self.plan.policy
        is_custom = policy is options.policy
        return {
            "policy": type(policy).__name__ if is_custom else config.policy,
            "depth": policy.max_depth
            if is_custom or policy == Fixed(0)
            else config.baseline_proposal_len,
            "max_proposal_len": config.max_proposal_len,
            "prior": "measured"
            if isinstance(config.acceptance_prior, MeasuredPrior)
            else "uncalibrated",
            "max_new_tokens": int(options.max_new_tokens),
            "stop": list(options.stop_strings),
            "seed": int(options.seed),
            "batch_size": int(options.batch_size),
            "dtype": self._pair.dtype.name,
            "strict": options.strict,
            "backend": self.plan.backend,
            "mesh": self._pair.mesh and list(self._pair.mesh.shape.values()),
            "date": options.date.isoformat(),
            **({"tree_size": int(self.plan.tree_size)} if self.plan.tree_size else {}),
        }

    def _make_requests(self, prompts: Sequence[Prompt]) -> dict[Request, Prompt]:
        return make_requests(self._pair, prompts, self.options)

    def _check_memory(self) -> None:
        drafting, depth = self.plan.policy.max_depth > 0, self.plan.depths[-1]
        self._pair.check_memory(*self._shape(self.requests), drafting=drafting, max_depth=depth)

    def _programs(self, requests: Collection[Request], *, streaming: bool) -> Programs:
        batch, capacity = self._shape(requests)
        return Programs(
            self._pair.start_loading(drafting=self.plan.policy.max_depth > 0),
            self.plan,
            self._sampling.sampler(),
            batch=batch,
            capacity=capacity,
            streaming=streaming,
            processing=self._processing,
            later_turns=any(map(has_next_turn, requests)),
        )

    def _shape(self, requests: Collection[Request]) -> tuple[int, int]:
        """Returns the batch size and the KV cache capacity that these requests need."""
        nodes = max(self.plan.tree_size, TREE_SCRATCH_SLOTS) if self.plan.tree_size else 0
        longest = max(max(one.limit, getattr(one, "last_limit", 0)) for one in requests)
        return self.options.rows_for(len(requests)), capacity_for(longest + nodes)
