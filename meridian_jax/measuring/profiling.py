"""Measuring what a cycle costs with these models on this device."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from meridian_jax.decoding import Decoder, Options, Plan, Weights
from meridian_jax.decoding.backend import choose_backend
from meridian_jax.decoding.compiling import cache_folder
from meridian_jax.decoding.pair import ModelPair
from meridian_jax.decoding.programs import capacity_for
from meridian_jax.drafters import Block, Context, Proposal
from meridian_jax.errors import InputError, check_int, naming
from meridian_jax.measuring.timing import HeldStep, take_turns
from meridian_jax.scheduler import Costs, CostTable, Fixed, load_costs, save_costs
from meridian_jax.scheduler.config import MAX_DEPTH
from meridian_jax.scheduler.cost_table import check_rising

CONTEXTS = 128, 1000
_BEHIND = 8  # tokens that the drafter is made to miss, to time its catching up

Progress = Callable[[Sequence[Any]], Iterable[Any]]


def profile(
    decoder: Decoder,
    *,
    batch_sizes: Sequence[int] | None = None,
    depths: Sequence[int] | None = None,
    contexts: Sequence[int] = CONTEXTS,
    repeats: int = 3,
    progress: Progress = iter,
    **options: Any,
) -> CostTable:
    """Times the real step, and the drafter alone, in turns. Each time is a median.

    Args:
      decoder: the models.
      batch_sizes: by default, `batch_size`.
      depths: the passes to time, which `adaptive` then compiles. By default 1, 3, 7 and so on up
        to the config's maximum. Depth 0 is always timed.
      contexts: the lengths of text to time them at.
      repeats: how often to time each.
      progress: wraps a list of work, as `tqdm` does.
      **options: the fields of `Options`.
    """
    pair, settings = decoder.models, Options.from_keywords(**options)
    check_int("repeats", repeats, 1)
    sizes = check_rising("batch_sizes", batch_sizes or [settings.batch_size], 1, 2**30)
    contexts = check_rising("contexts", contexts, _BEHIND + 2, 2**30)
    if not pair.has_drafter:
        raise InputError("there is nothing to profile without a drafter")
    if pair.mesh is not None and pair.mesh.is_multi_process:
        raise InputError("one process profiles, on its own devices")
    plan, sampling = _plan(pair, settings, depths), settings.sampling(pair.sampling)
    target, drafter = pair.weights()
    weights = Weights(target, _Insistent(drafter))
    capacity = capacity_for(contexts[-1] + plan.deepest + 1)
    held = functools.partial(HeldStep, weights, plan, sampling.sampler(), capacity=capacity)
    batches = [
        _time(size, [held(batch=size, context=c) for c in contexts], plan, repeats, progress)
        for size in sizes
    ]
    origin = pair.provenance(sampling, settings.rule, thinking=False)
    return CostTable(origin, pair.setup(strict=settings.strict), batches)


def kept_profile(
    decoder: Decoder, batch_sizes: Sequence[int], *, progress: Progress = iter, **options: Any
) -> CostTable:
    """The table that this set-up has in Meridian's cache folder, profiled first if it has none."""
    pair, settings = decoder.models, Options.from_keywords(**options)
    if pair.mesh is not None and pair.mesh.is_multi_process:
        raise InputError("several hosts must be given the same cost table")
    models = pair.checkpoint.name, pair.drafter_name, jax.devices()[0].device_kind
    key = models, pair.setup(strict=settings.strict), batch_sizes, _plan(pair, settings).passes
    path = (
        cache_folder()
        / "costs"
        / f"{hashlib.sha256(json.dumps(key).encode()).hexdigest():.16}.toml"
    )
    if not path.exists():
        with naming(path.parent):
            path.parent.mkdir(parents=True, exist_ok=True)
        save_costs(profile(decoder, batch_sizes=batch_sizes, progress=progress, **options), path)
    return load_costs(path)


def _plan(pair: ModelPair, settings: Options, depths: Sequence[int] | None = None) -> Plan:
    vocab, most = pair.checkpoint.config.vocab_size, settings.speculation(pair.default_config())
    if depths is None:
        passes = Plan(vocab_size=vocab, policy=Fixed(max(most.max_proposal_len, 1))).depths
    else:
        passes = tuple(sorted({0, *check_rising("depths", depths, 0, MAX_DEPTH)}))
        check_int("the deepest of depths", passes[-1], 1)
    block = settings.rule == "block" and settings.sampling(pair.sampling).temperature > 0
    return Plan(
        vocab_size=vocab,
        policy=Fixed(passes[-1]),
        rule=settings.rule,
        passes=passes,
        strict_depth=max(most.max_proposal_len, passes[-1]) if settings.strict else None,
        backend=choose_backend(settings.backend, block=block),
        mesh=pair.mesh,
    )


def _time(size: int, steps: list[HeldStep], plan: Plan, repeats: int, progress: Progress) -> Costs:
    depths = plan.passes or ()
    runs = {
        (name, 0, 1): steps[0].drafting(1, n) for name, n in (("first", 0), ("behind", _BEHIND))
    }
    for index, step in enumerate(steps):
        runs |= {("cycle", index, depth): step.at(depth) for depth in depths}
        runs |= {("draft", index, depth): step.drafting(depth) for depth in depths[1:]}
    us = {key: 1e6 * np.median(found) for key, found in take_turns(runs, repeats, progress).items()}
    cycle, draft = (
        np.array(
            [[us.get((part, index, depth), 0) for depth in depths] for index in range(len(steps))]
        )
        for part in ("cycle", "draft")
    )
    # More drafts are never cheaper, whatever the noise says.
    draft, verify = (np.maximum.accumulate(x, axis=1).round(1) for x in (draft, cycle - draft))
    return Costs(
        batch_size=size,
        depths=depths,
        contexts=[step.context for step in steps],
        draft_us=draft.tolist(),
        verify_us=verify.tolist(),
        catch_up_us=round(max(float(us["behind", 0, 1] - us["first", 0, 1]), 0) / _BEHIND, 1),
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Insistent:
    """A drafter that always offers what it is asked for, so that the full pass is timed."""

    drafter: Any

    @property
    def name(self) -> str:
        return self.drafter.name

    @property
    def deterministic(self) -> bool:
        return self.drafter.deterministic

    def init(self, batch: int, capacity: int) -> Any:
        return self.drafter.init(batch, capacity)

    def propose(self, state: Any, context: Context) -> tuple[Any, Proposal]:
        state, proposal = self.drafter.propose(state, context)
        tokens = jnp.clip(proposal.tokens, 0, context.vocab_size - 1)
        return state, proposal._replace(tokens=tokens, lengths=None)

    def commit(self, state: Any, block: Block) -> Any:
        return self.drafter.commit(state, block)
