"""The host's side of decoding: it keeps the batch full, and hands each step to its transcript."""

import time
from collections.abc import Iterable, Iterator

from meridian_jax.decoding.loop import LOG_STEPS
from meridian_jax.decoding.programs import Programs
from meridian_jax.decoding.slots import retire
from meridian_jax.decoding.state import Info
from meridian_jax.decoding.transcript import Transcript
from meridian_jax.waiting import waiting_for


def drive(programs: Programs, transcripts: Iterable[Transcript]) -> Iterator[Transcript]:
    """Decodes every transcript's request, and yields a transcript each time it has grown."""
    waiting, state = iter(transcripts), programs.start()
    running: dict[int, Transcript] = {}
    last_prompt = None
    while True:
        free = [slot for slot in range(programs.batch) if slot not in running]
        admitted = dict(zip(free, waiting, strict=False))
        for slot, transcript in admitted.items():
            began, request = time.perf_counter(), transcript.request
            with waiting_for("Reading the prompt"):
                if request.prompt != last_prompt:  # A prompt's samples share one prefill.
                    last_prompt, caches = request.prompt, programs.prefill(request.prompt)
                state = programs.admit(state, slot, request, caches)
            transcript.prefill_seconds += time.perf_counter() - began
        running |= admitted
        if not running:
            return
        half = programs.batch // 2
        if len(running) <= half and programs.halving_pays(max(t.room for t in running.values())):
            idle = [slot for slot in range(programs.batch) if slot not in running]
            state = programs.shrink(state, [*running, *idle][:half])  # Idle, so none is waiting.
            running = dict(enumerate(running.values()))

        began = time.perf_counter()
        # The step that gives a first token runs alone, since its time belongs to prefill.
        state, log = programs.advance(state, 1 if admitted else LOG_STEPS)
        seconds_a_step = (time.perf_counter() - began) / len(log.committed)

        for slot, transcript in list(running.items()):
            for fields in zip(*(field[:, slot].tolist() for field in log), strict=True):
                transcript.record(Info(*fields), seconds_a_step)
            if transcript.finished:
                del running[slot]
                if transcript.met_stop_string:
                    state = retire(state, slot)
            yield transcript
