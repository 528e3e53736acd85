"""From prompts to a trace on disk, resumably."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import tqdm

from meridian_jax.decoding import Decoder, Options, Request, Response
from meridian_jax.decoding.job import Job
from meridian_jax.errors import InputError, check_int
from meridian_jax.measuring.trace import Header, Record, digest
from meridian_jax.measuring.trace_file import TraceWriter
from meridian_jax.prompts import Content, Prompt
from meridian_jax.scheduler import Fixed, SpeculationConfig


class Recorded(NamedTuple):
    """What one call of `record` did, in responses."""

    written: int
    resumed: int  # were on disk already
    failed: int  # of those written, ended in an error


def record(
    decoder: Decoder,
    prompts: Iterable[Prompt | Content],
    out: str | os.PathLike[str],
    *,
    control_out: str | os.PathLike[str] | None = None,
    shard: tuple[int, int] = (0, 1),
    dense: bool | None = None,
    store_text: bool = False,
    progress: bool = False,
    **options: Any,
) -> Recorded:
    """Decodes `prompts` and appends each response to the trace `out` as soon as it ends.

    Called again, it decodes only what the trace lacks. A trace with other settings is refused.

    Args:
      decoder: the models.
      prompts: each is counted under its `domain`.
      out: the trace.
      control_out: a second trace, of the same prompts with thinking off. Both share the batch.
      shard: (I, N) takes every Nth response, from number I. I counts from 0.
      dense: decode plainly and draft at every position. By default, wherever that is exact: at a
        fixed depth, under `coupled` or greedy decoding.
      store_text: keep the prompt, the text and the token ids too.
      progress: show a bar on standard error.
      **options: the fields of `Options`. Without a `config`, the policy is `fixed` at depth 7.
    """
    check_int("the number of shards", shard[1], 1)
    check_int("the shard's index", shard[0], 0, shard[1] - 1)
    if options.get("config") is None:
        options["config"] = SpeculationConfig(policy="fixed")
    settings = Options.from_keywords(**options)
    if iter(prompts) is prompts:
        prompts = list(prompts)  # They are read more than once.
    job = Job(decoder.models, prompts, settings)
    dense = _choose_dense(job, dense)
    arms = [_Arm(Job(decoder.models, prompts, settings, dense=dense), out, shard, store_text)]
    if control_out is not None:
        off = dataclasses.replace(settings, thinking=False)
        control = Job(decoder.models, prompts, off, dense=dense)
        arms.append(_Arm(control, control_out, shard, store_text))
        _check_control(*arms)

    with contextlib.ExitStack() as stack:
        for arm in arms:
            stack.enter_context(arm.writer)
        due = {request: arm for arm in arms for request in arm.due()}
        for arm in arms:
            arm.writer.start()
        resumed, failed = sum(len(arm.writer.done) for arm in arms), 0
        total, tokens = resumed + len(due), dict[Request, int]()
        bar = tqdm.tqdm(total=total, initial=resumed, unit="response", disable=not progress)
        stack.enter_context(bar)
        for transcript in arms[0].job.transcripts(streaming=True, requests=due):
            tokens[transcript.request] = len(transcript.token_ids)
            if transcript.finished:
                arm = due[transcript.request]
                response = arm.job.response(transcript)
                arm.write(transcript.request, response)
                failed += response.finish_reason == "error"
            bar.set_postfix_str(f"{sum(tokens.values())} tokens", refresh=False)
            bar.miniters = 0
            bar.update(int(transcript.finished))
    return Recorded(len(due), resumed, failed)


class _Arm:
    """One thinking mode's share of a recording, and the trace that it goes to."""

    def __init__(
        self, job: Job, out: str | os.PathLike[str], shard: tuple[int, int], store_text: bool
    ) -> None:
        if len(origins := {job.provenance(request) for request in job.requests}) != 1:
            raise InputError("a trace needs one or more prompts, all in one thinking mode")
        self.job, self.provenance, self._store_text = job, origins.pop(), store_text
        self._requests: Sequence[Request] = job.requests[shard[0] :: shard[1]]
        self.writer = TraceWriter(out, Header(self.provenance, self._settings()))

    def due(self) -> list[Request]:
        """The requests that the trace lacks. Raises if it holds any that are not this run's."""
        requests = {(request.id, request.sample): request for request in self._requests}
        for (name, sample), recorded in self.writer.done.items():
            if (request := requests.get((str(name), sample))) is None:
                raise InputError(
                    f"{self.writer.path} holds sample {sample} of {name!r}, which is not among "
                    "this run's prompts, samples and shard"
                )
            if recorded != digest(request.prompt):
                raise InputError(f"{self.writer.path} was recorded with another text for {name!r}")
        return [request for key, request in requests.items() if key not in self.writer.done]

    def write(self, request: Request, response: Response) -> None:
        """Puts a finished response on disk."""
        plan, prompt = self.job.plan, self.job.prompts[request]
        depth = plan.policy.max_depth if plan.dense else None
        text = {"prompt": prompt.content, "text": response.text, "token_ids": response.token_ids}
        record = Record.of(response, prompt.domain, dense_depth=depth)
        self.writer.write(record, text if self._store_text else None)

    def _settings(self) -> dict[str, Any]:
        plan, settings = self.job.plan, self.job.settings
        for name in ("batch_size", "max_proposal_len", "prior"):
            del settings[name]
        if not isinstance(plan.policy, Fixed):
            settings["scheduler"] = repr(plan.policy)
        markers = plan.router.think_start, plan.router.think_end
        settings |= {"markers": markers, "dense": plan.dense, "store_text": self._store_text}
        return json.loads(json.dumps(settings))  # As they will be read back.


def _choose_dense(job: Job, wanted: bool | None) -> bool:
    if job.plan.policy.max_depth == 0:
        raise InputError("there is no acceptance to record without a drafter, or at depth 0")
    exact = isinstance(job.plan.policy, Fixed) and (job.plan.rule == "coupled" or job.greedy)
    if wanted and not exact:
        raise InputError(
            "dense recording needs the fixed policy, and the coupled rule or greedy decoding"
        )
    return exact if wanted is None else wanted


def _check_control(main: _Arm, control: _Arm) -> None:
    if Path(main.writer.path).resolve() == Path(control.writer.path).resolve():
        raise InputError(f"the control needs a trace of its own, not {main.writer.path}")
    if not main.provenance.thinking_mode:
        raise InputError("a thinking-off control needs a run with thinking on, and this has none")
    if control.provenance.thinking_mode:
        raise InputError("there can be no control: the chat template does not turn thinking off")
