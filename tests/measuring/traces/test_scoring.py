"""Scoring a drafter on stored responses gives the cycles of a live run."""

import functools
import gzip
import json

import numpy as np
import pytest

from meridian_jax import Decoder, InputError, Prompt, record, report
from meridian_jax.cli.main import main
from meridian_jax.decoding import Options
from meridian_jax.decoding.runtime.scoring_job import tokenize_responses
from meridian_jax.measuring import read_trace
from meridian_jax.measuring.traces.scoring import open_responses, writing_options
from meridian_jax.models import Checkpoint
from meridian_jax.prompts.files import starter_prompts
from tests.support import tokenizers
from tests.support.recorded_models import with_tokenizer
from tests.support.toys import DATA, THINKER, cut_to_layers, made_up_table

TEXTS = ["What is 7 plus 4 cups?", "What is 9 plus 5 birds?", "What is 3 plus 8 coins?"]
PROMPTS = [Prompt(text, f"sum:{index}") for index, text in enumerate(TEXTS)]
WRITING = {"thinking": True, "max_new_tokens": 48, "seed": 3, "samples": 2, "temperature": 1.0}
SHAPE = {"depth": 3, "batch_size": 2}
SLOW = pytest.mark.slow


@functools.cache
def lookup():
    return Decoder(THINKER, "ngram", dtype="float32")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("source") / "source.jsonl"
    record(lookup(), PROMPTS, path, store_tokens=True, **WRITING, **SHAPE)
    return path


def lines(path):
    found = [json.loads(line) for line in path.read_text().splitlines()[1:]]
    return {(one["id"], one["sample"]): one for one in found}


def write(path, records):
    path.write_text("".join(json.dumps(one) + "\n" for one in records))
    return path


def assert_same(scored, live):
    """Compares every field of every response. Fractions may differ by rounding."""

    def compare(ours, theirs):
        assert ours.keys() - {"unexpected_tokens", "response_digest"} == theirs.keys()
        for name, value in theirs.items():
            if name == "dense":
                compare(ours[name], value)
            elif name in ("entropy", "confidences"):
                assert np.hstack(ours[name]) == pytest.approx(np.hstack(value), abs=2e-3)
            else:
                assert ours[name] == value, name

    scored, live = lines(scored), lines(live)
    assert scored.keys() == live.keys()
    for key, line in live.items():
        compare(scored[key], line)
        assert not scored[key].get("unexpected_tokens")
    assert sum(sum(one["accepted_draft_lengths"]) for one in live.values()) > 0


@pytest.mark.parametrize(
    ("drafter", "options"),
    [
        ("ngram", {}),
        ("model", {}),
        ("dspark", {}),
        *(
            pytest.param(*case, marks=SLOW)
            for case in [
                *((name, {}) for name in ("dflash", "eagle3", "ngram+self:int4", "text", "mapped")),
                ("suffix", {"batch_size": 1}),
                ("text", {"dense": False}),
                ("model", {"policy": "guarded"}),
                ("eagle3", {"tree_size": 6}),
                ("model", {"tree_size": 6}),
            ]
        ),
    ],
    ids=str,
)
def test_every_kind_of_drafter_gets_the_cycles_of_a_live_run(source, tmp_path, drafter, options):
    made = {
        "model": lambda folder: cut_to_layers(folder, 4),
        "text": tokenizers.without_last_merge,
        "mapped": lambda folder: tokenizers.with_two_ids_swapped(folder, "a", "b"),
    }
    name = made[drafter](tmp_path / "drafter") if drafter in made else drafter
    name = DATA / name if (DATA / drafter).exists() else name
    live, scored, options = tmp_path / "live.jsonl", tmp_path / "scored.jsonl", SHAPE | options
    record(lookup().with_drafter(name), PROMPTS, live, **WRITING, **options)
    done = record(lookup().with_drafter(name), PROMPTS, scored, responses=source, **options)
    assert done == (6, 0, 0)
    assert_same(scored, live)
    assert read_trace(scored).header.differences(read_trace(live).header) == {
        "scored": ("seed", None)
    }


@SLOW
def test_so_does_the_multi_token_head_of_a_recurrent_target(tmp_path):
    decoder = Decoder(with_tokenizer("qwen3_5", tmp_path), "mtp", dtype="float32")
    prompts = [Prompt([5, 9, 7, 30 + index], str(index)) for index in range(3)]
    live, scored = tmp_path / "live.jsonl", tmp_path / "scored.jsonl"
    options = {"store_text": True, **SHAPE}
    record(decoder, prompts, live, max_new_tokens=110, temperature=1.0, ignore_eos=True, **options)
    record(decoder, [], scored, responses=live, **options)
    assert_same(scored, live)


@SLOW
def test_so_do_adaptive_depths_with_penalties_and_a_thinking_budget(tmp_path):
    decoder = lookup().with_drafter(DATA / "dspark")
    options = {"costs": made_up_table(decoder), "store_tokens": True, "depth": 3, "batch_size": 1}
    writing = WRITING | {"presence_penalty": 0.7, "thinking_budget": 9, "min_p": 0.05}
    live, scored = tmp_path / "live.jsonl", tmp_path / "scored.jsonl"
    record(decoder, PROMPTS, live, **writing, **options)
    record(decoder, PROMPTS, scored, responses=live, **options)
    assert_same(scored, live)


@pytest.mark.parametrize("stop", [None, " and"])
def test_later_turns_and_stored_prompts_need_no_prompt_file(tmp_path, stop):
    prompts = [Prompt(TEXTS[0], "a", later_turns=TEXTS[1:]), PROMPTS[1]]
    live, scored, again = (tmp_path / name for name in ("live", "scored", "again"))
    options = {"store_text": True, **SHAPE}
    record(
        lookup(),
        prompts,
        live,
        all_turns=True,
        stop=stop,
        **WRITING | {"thinking": not stop},
        **options,
    )
    record(lookup(), [], scored, responses=live, **options)
    record(lookup(), [], again, responses=scored, **options)
    ours, theirs = lines(again), lines(live)
    assert len(theirs) == 8
    for name in ("acceptance_lengths", "prompt_digest", "num_input_tokens", "finish_reason"):
        assert {k: v[name] for k, v in ours.items()} == {k: v[name] for k, v in theirs.items()}
    edited = [Prompt(TEXTS[0], "a", later_turns=TEXTS[:0:-1]), PROMPTS[1]]
    with pytest.raises(InputError, match="this turn was recorded with another text"):
        record(lookup(), edited, tmp_path / "edited", responses=live, **options)


@pytest.mark.parametrize("built_in", [False, True])
def test_prompts_without_ids_and_the_built_in_ones_are_found_again(tmp_path, built_in):
    live, scored = tmp_path / "live.jsonl", tmp_path / "scored.jsonl"
    prompts = starter_prompts(1) if built_in else TEXTS
    record(lookup(), prompts, live, store_tokens=True, **WRITING | {"thinking": False}, **SHAPE)
    record(lookup(), [] if built_in else TEXTS, scored, responses=live, **SHAPE)
    assert len(lines(live)) == 6
    assert {k: v["dense"] for k, v in lines(scored).items()} == {
        k: v["dense"] for k, v in lines(live).items()
    }


def test_a_template_that_opens_the_think_span_gets_one_marker(edited, tmp_path):
    folder = edited()
    template = (folder / "chat_template.jinja").read_text()
    (folder / "chat_template.jinja").write_text(
        template.replace("\n\n{% endif %}", "\n\n{% else %}<think>\n{% endif %}")
    )
    pair = Decoder(folder, "ngram").models
    answers = [
        {"response": "<think>Add.\n</think>\n\n11"},
        {"response": "11", "reasoning": "Add."},
        {"response": "Add.", "finish_reason": "length"},
    ]
    for answer, expected in zip(
        answers, ["Add.\n</think>\n\n11<|im_end|>"] * 2 + ["Add."], strict=True
    ):
        file = open_responses(
            pair, write(tmp_path / "a.jsonl", [{"prompt": "a", **answer}]), [], {}
        )
        options = Options(**writing_options(pair, file, {}))
        [(request, response)] = tokenize_responses(pair, file.responses, options).items()
        written = pair.tokenizer.decode(request.prompt + response.token_ids)
        assert written.endswith(f"assistant\n<think>\n{expected}")


@SLOW
def test_three_drafters_on_sampled_chats_are_all_contrasted(first_layers, tmp_path, capsys):
    live = lookup().generate_batch(PROMPTS, thinking=True, samples=2, policy="fixed", **SHAPE)
    chats = ({"prompt": TEXTS[int(one.id[-1])], "response": one.text} for one in live)
    flags = [f"--target={THINKER}", f"--responses={write(tmp_path / 'chats.jsonl', chats)}"]
    flags += ["--dtype=float32", "--depth=3", "--batch_size=4"]
    outs = [tmp_path / f"{index}.jsonl" for index in range(3)]
    drafters = "ngram", first_layers, tokenizers.without_last_merge(tmp_path / "text")
    for drafter, out in zip(drafters, outs, strict=True):
        assert main(["record", *flags, f"--drafter={drafter}", f"--out={out}"]) == 0
    assert [one["runs"] for one in report(outs).to_json()["contrasts"]] == [[1, 2], [1, 3], [2, 3]]
    flags += [f"--drafter={drafters[2]}", "--policy=adaptive", "--shard=1/2"]
    assert main(["record", *flags, f"--out={tmp_path / 'adaptive.jsonl'}"]) == 0
    assert "Recorded 3 responses" in capsys.readouterr().err


@pytest.mark.parametrize("form", ["messages", "reasoning", "sharegpt", "completion", "ids"])
def test_chats_in_each_form_give_the_same_cycles(tmp_path, form):
    options = {"temperature": 0, **SHAPE}
    live = lookup().generate_batch(PROMPTS, thinking=True, policy="fixed", **options)

    def as_record(prompt, one):
        user, [thought, answer] = prompt.content, one.text.removeprefix("<think>").split("</think>")
        reply = {"reasoning_content": thought, "content": answer}
        reply = {"role": "assistant", **(reply if form == "reasoning" else {"content": one.text})}
        return {"id": one.id} | {
            "sharegpt": {
                "conversations": [
                    {"from": "human", "value": user},
                    {"from": "gpt", "value": answer, "reasoning": thought},
                ]
            },
            "completion": {"prompt": user, "completion": one.text},
            "ids": one.to_json(),
        }.get(form, {"messages": [{"role": "user", "content": user}, reply]})

    chats = write(tmp_path / "chats.jsonl", map(as_record, PROMPTS, live))
    record(lookup(), PROMPTS * (form == "ids"), tmp_path / "out.jsonl", responses=chats, **options)
    found = lines(tmp_path / "out.jsonl")
    for one in live:
        line = found[one.id, 0]
        assert line["acceptance_lengths"] == [cycle.committed for cycle in one.cycles]
        assert line["phases"] == [cycle.phase for cycle in one.cycles]
        assert (line["finish_reason"], line["unexpected_tokens"]) == ("stop", 0)
        assert line["entropy"] == pytest.approx(one.entropies, abs=1e-4)
        assert line["support"] == one.supports


@SLOW
def test_sampled_chats_are_accepted_as_often_as_under_rejection(first_layers, tmp_path):
    decoder = lookup().with_drafter(first_layers)
    sampling = {"temperature": 1.5, "top_k": 0, "top_p": 1.0, "thinking": True, "ignore_eos": True}
    options = {"max_new_tokens": 40, "depth": 3, "batch_size": 16, **sampling}
    live = decoder.generate_batch(PROMPTS, samples=200, policy="fixed", rule="rejection", **options)
    chats = write(tmp_path / "chats.jsonl", (one.to_json() for one in live))
    record(decoder, PROMPTS, out := tmp_path / "out.jsonl", responses=chats, seed=1, **options)
    assert read_trace(out).header.settings["scored"] == "rejection"
    assert read_trace(out).header.provenance.rule == "rejection"
    found = lines(out)
    counts = np.array(
        [
            [
                sum(c.accepted for c in one.cycles),
                sum(found[one.id, one.sample]["accepted_draft_lengths"]),
            ]
            for one in live
        ]
    )
    difference = counts[:, 0] - counts[:, 1]
    error = difference.std() / len(difference) ** 0.5
    assert abs(difference.mean()) < 3 * error < 0.06 * counts.mean()


def test_text_that_the_target_would_not_write_gives_a_warning(tmp_path):
    chat = {"prompt": TEXTS[0], "response": "Zebras quickly jump over lazy foxes."}
    chats = write(
        tmp_path / "chats.jsonl", [chat, chat | {"finish reason": "length", "sample": 1.0}]
    )
    with pytest.warns(UserWarning, match="the target would not have written"):
        record(lookup(), [], out := tmp_path / "out.jsonl", responses=chats, temperature=0, **SHAPE)
    endings = {key: line["finish_reason"] for key, line in lines(out).items()}
    assert endings == {("chats:0", 0): "stop", ("chats:0", 1): "length"}
    assert read_trace(out).header.thinking_mode is False
    write(chats, [chat | {"response": "Zebras sleep."}, chat])
    with pytest.raises(InputError, match="scores another response than"):
        record(lookup(), [], out, responses=chats, temperature=0, **SHAPE)


def test_the_command_takes_its_settings_from_a_compressed_trace_and_resumes(
    source, tmp_path, capsys
):
    packed, out = tmp_path / "source.jsonl.gz", tmp_path / "out.jsonl"
    packed.write_bytes(gzip.compress(source.read_bytes()))
    assert not any(text in source.read_text() for text in TEXTS)
    prompts = write(tmp_path / "sum.jsonl", ({"prompt": text} for text in TEXTS))
    flags = [f"--target={THINKER}", "--drafter=ngram", "--depth=3", "--batch_size=2", "--json"]
    flags += [f"--responses={packed}", f"--prompts={prompts}", f"--out={out}", "--store_tokens"]
    for rows, expected in ((2, [4, 0, 0]), (3, [2, 4, 0])):
        assert main(["record", *flags, f"--rows={rows}"]) == 0
        assert [*json.loads(capsys.readouterr().out).values()] == expected
    assert [one["dense"] for _, one in sorted(lines(out).items())] == [
        one["dense"] for _, one in sorted(lines(source).items())
    ]
    assert "The cycles are those of a live run with this seed" in " ".join(str(report(out)).split())
    with pytest.raises(InputError, match="is compressed; decompress it"):
        record(lookup(), PROMPTS, packed, store_tokens=True, **WRITING, **SHAPE)
    packed.write_bytes(packed.read_bytes()[:-40])
    with pytest.raises(InputError, match="the gzip file is damaged"):
        report(packed)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"prompts": []}, "line 2: it does not hold its prompt"),
        ({"prompts": ["Another text"]}, "holds no response to these prompts"),
        ({"prompts": [Prompt("Another text", one.id) for one in PROMPTS]}, "with another prompt"),
        ({"seed": 4}, "recorded with seed = 3, and not 4"),
        ({"temperature": 0}, "recorded with temperature = 1.0"),
        ({"rule": "block"}, "under the rule coupled"),
        ({"samples": 2}, "samples has no effect"),
        ({"control_out": "control.jsonl"}, "have no control"),
        ({"depth": 0}, "no acceptance to record"),
        ({"markers": ("a", "b")}, "markers"),
        ({"responses": ["a"]}, "by the path of their file"),
    ],
)
def test_a_run_that_does_not_fit_the_trace_is_refused(
    source, tmp_path, no_loading, changes, message
):
    arguments = {"prompts": PROMPTS, "out": tmp_path / "out.jsonl", "responses": source} | changes
    with pytest.raises(InputError, match=message):
        record(lookup(), **arguments)
    assert list(tmp_path.iterdir()) == []


def test_another_target_and_a_trace_without_tokens_are_refused(source, first_layers, tmp_path):
    with pytest.raises(InputError, match="the target's weights or config differ"):
        record(Decoder(first_layers, "ngram"), PROMPTS, tmp_path / "a.jsonl", responses=source)
    with pytest.raises(InputError, match="a trace of their own"):
        record(lookup(), PROMPTS, source, responses=source)
    bare = tmp_path / "bare.jsonl"
    bare.write_text(source.read_text().replace('"token_ids"', '"other"'))
    with pytest.raises(InputError, match="record the trace with store_tokens"):
        record(lookup(), PROMPTS, tmp_path / "a.jsonl", responses=bare)


@pytest.mark.parametrize(
    ("chats", "message"),
    [
        ([], "holds no response"),
        (["text"], "line 1: expected a prompt and a response"),
        ([{"prompt": "a", "respons": "b"}], "it has no response"),
        ([{"messages": [{"role": "user", "content": "a"}]}], "it has no response"),
        ([{"messages": [{"role": "assistant", "content": "a"}]}], "no message comes before"),
        ([{"response": "b"}], "it has nothing under any of prompt"),
        ([{"prompt": "a", "response": 3}], "must be text, not 3"),
        ([{"prompt": "a", "response": ""}], "line 1: it has no tokens"),
        ([{"prompt": "a", "token_ids": [1, 999]}], "line 1: a token id"),
        ([{"prompt": "a", "response": "b", "finish_reason": "error"}], "finish_reason"),
        ([{"prompt": "a", "response": "z" * 600}], "in a context of 512"),
        ([{"prompt": "a", "response": "b", "id": "x", "sample": 0}] * 2, "line 2: .* there twice"),
    ],
)
def test_bad_chats_are_refused_by_line(tmp_path, no_loading, chats, message):
    with pytest.raises(InputError, match=message):
        record(lookup(), [], tmp_path / "out.jsonl", responses=write(tmp_path / "a.jsonl", chats))


def test_a_target_that_need_not_run_is_not_loaded(source, first_layers, tmp_path, monkeypatch):
    loaded, load = [], Checkpoint.load
    monkeypatch.setattr(Checkpoint, "load", lambda c, *a, **k: loaded.append(c) or load(c, *a, **k))
    decoder = Decoder(THINKER, first_layers, dtype="float32")
    assert record(decoder, PROMPTS, tmp_path / "out.jsonl", responses=source, **SHAPE).written == 6
    assert [one.config.num_layers for one in loaded] == [2]
