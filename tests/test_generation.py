"""The scheduler and the generation pipeline, on a decoder whose every step is known."""

import gc
import mmap
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import generation

from taskzoo import Data, DataError, Decoder, HostLogits, InputError, Model, ModelError, Scheduler, TextEncoder
from taskzoo.host import Host
from taskzoo.testing.kit import write_jsonl
from taskzoo_generation.data import read_examples, read_samples
from taskzoo_generation.pieces import Detokenizer
from taskzoo_generation.prompts import Pair, Target
from taskzoo_generation.sampling import GenerationOptions, Sampler
from taskzoo_serving.kv_cache import KvCache

TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}\n\n{% endfor %}"
TEMPLATE += "{{ 'a:' if add_generation_prompt }}"
END = 256
TOKENIZER = Tokenizer(models.BPE({x: n for n, x in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
TOKENIZER.pre_tokenizer, TOKENIZER.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
TOKENIZER.add_special_tokens(["</s>"])


class Reciter(Decoder):
    """Continues whichever of its texts a sequence begins, a byte a token, then ends. Anything else gives NaN."""

    def __init__(self, texts):
        super().__init__()
        self.texts = [[*TOKENIZER.encode(text).ids, END] for text in texts]
        self.held, self.steps, self.numbers = {}, [], count()

    def open(self, capacity):
        self.held[sequence := next(self.numbers)] = []
        return sequence

    def fork(self, sequence, length, capacity):
        self.held[twin := self.open(capacity)] = self.held[sequence][:length]
        return twin

    def truncate(self, sequence, length):
        del self.held[sequence][length:]

    def close(self, sequence):
        del self.held[sequence]

    def step(self, feeds):
        self.steps.append([len(feed.tokens) for feed in feeds])
        rows = []
        for sequence, tokens, wanted in feeds:
            held = self.held[sequence] = self.held[sequence] + tokens
            for end in range(len(held) - wanted + 1, len(held) + 1):
                known = [text[end] for text in self.texts if text[:end] == held[:end] and end < len(text)]
                rows.append(100.0 * (np.arange(END + 1) == known[0]) if known else np.full(END + 1, np.nan))
        return HostLogits(np.array(rows, np.float32).reshape(-1, END + 1))


def reciting(*texts, max_length=1024, template=TEMPLATE):
    settings = {"defaults": {}, "end_ids": [END], "start_id": None, "chat_template": template}
    settings["special_tokens"] = {"eos_token": "</s>"}
    decoder = Reciter(texts)
    return Model(Host().plugin("generation"), decoder, TextEncoder(TOKENIZER.to_str(), max_length), settings), decoder


def test_streams_hold_whole_characters():
    model, _ = reciting("Repeat: 🦉 猫!")
    assert list(model.stream("Repeat:")) == [" ", "🦉", " ", "猫", "!"]
    (result,) = model.predict(["Repeat:"])
    assert (result.text, result.finish_reason, result.prompt_tokens, result.completion_tokens) == (
        " 🦉 猫!",
        "stop",
        7,
        11,
    )
    assert "".join(model.stream("Repeat:", max_new_tokens=3)) == model.predict(["Repeat:"], max_new_tokens=3)[0].text


def test_a_leading_space_survives_sentencepiece_decoding():
    tokenizer = Tokenizer(models.WordLevel({"▁a": 0, "▁b": 1}, "▁a"))
    tokenizer.decoder = decoders.Metaspace()
    text = Detokenizer(tokenizer, [0])
    assert [text.add(1), text.add(0)] == [" b", " a"]


@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({"stop": "6, 7"}, " 5, ", "stop"),
        ({"stop": "6, x"}, " 5, 6, 7, 8", "stop"),
        ({"stop": "6, x", "max_new_tokens": 6}, " 5, 6,", "length"),
        ({"stop": "8, 9"}, " 5, 6, 7, 8", "stop"),
        ({"stop": ["7", "6, 7"]}, " 5, ", "stop"),
        ({"stop": "4,"}, " 5, 6, 7, 8", "stop"),
    ],
)
def test_stop_strings(options, text, reason):
    model, _ = reciting("1, 2, 3, 4, 5, 6, 7, 8")
    (result,) = model.predict(["1, 2, 3, 4,"], **options)
    assert (result.text, result.finish_reason) == (text, reason)
    assert "".join(model.stream("1, 2, 3, 4,", **options)) == text


def test_the_context_ends_with_length_and_a_longer_prompt_is_refused():
    model, decoder = reciting("x" * 2000)
    results = model.predict(["x" * 1020, "x" * 1024], max_new_tokens=20)
    assert [(x.text, x.finish_reason) for x in results] == [("xxxx", "length"), ("", "length")]
    decoder.steps.clear()
    with pytest.raises(InputError, match=r"Input 1 .* 1025 tokens.* 1024"):
        model.predict(["x", "x" * 1025])
    with pytest.raises(InputError, match="over 16384 tokens"):
        model.stream("x" * 10**7)
    assert not decoder.steps


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "no start token"),
        ([], {}, "no messages"),
        ([{"role": "user"}], {}, "message 0"),
        ([{"role": "user", "content": 3}], {}, "content of message 0"),
        ("a", {"stop": ""}, "empty text"),
        ("a", {"top_p": 1.5}, "top_p"),
        ("a", {"repetition_penalty": 1e308}, "at most 1000"),
    ],
)
def test_bad_input_is_refused_when_the_call_is_made(prompt, options, message):
    model, _ = reciting("ab")
    for call in (lambda: model.predict([prompt], **options), lambda: model.stream(prompt, **options)):
        with pytest.raises(InputError, match=message):
            call()


@pytest.mark.parametrize(
    ("template", "error", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", ModelError, "SecurityError"),
        ("{{ messages.append(1) }}", ModelError, "SecurityError"),
        ("{% if %}", ModelError, "not valid"),
        ("{{ raise_exception('Roles must alternate') }}", InputError, "Roles must alternate"),
    ],
)
def test_templates_are_sandboxed(template, error, message):
    with pytest.raises(error, match=message):
        reciting(template=template)[0].predict(["Hi"], chat=True)


def test_a_run_longer_than_any_text_bans_nothing():
    assert reciting("abab")[0].predict(["a"], no_repeat_ngram_size=10**30)[0].text == "bab"


def test_likelihoods_share_steps():
    model, decoder = reciting("abc", "abcde")
    assert [each.tokens for each in model.likelihood(["abc", "abcde"])] == [2, 4]
    assert decoder.steps == [[2, 4]]


def test_sequences_join_and_leave_between_steps():
    model, decoder = reciting("abcdefgh", "xyz12")
    first = model.stream("ab")
    assert next(first) == "c"
    assert model.predict(["xyz"])[0].text == "12"
    assert "".join(first) == "defgh"
    assert decoder.steps == [[2], [1, 3], [1, 1], [1, 1], [1], [1], [1]]
    assert not decoder.held


@pytest.mark.parametrize("closed", [True, False], ids=["closed", "dropped"])
def test_a_stream_that_is_given_up_takes_no_further_step(closed):
    model, decoder = reciting("a" * 600, "xyz")
    stream = model.stream("a", max_new_tokens=500)
    next(stream)
    if closed:
        stream.close()
        assert (list(stream), stream.result().finish_reason) == ([], "cancelled")
    del stream
    gc.collect()
    model.predict(["x"])
    assert decoder.steps == [[1]] * 4
    assert not decoder.held


def test_limits_make_jobs_wait_their_turn():
    model, decoder = reciting("abcd")
    for limits in ({"max_sequences": 2}, {"max_tokens": 11}):
        model.pipeline.scheduler, decoder.steps = Scheduler(decoder, **limits), []
        assert [x.text for x in model.predict(["a"] * 5, max_new_tokens=4)] == ["bcd"] * 5
        assert max(map(len, decoder.steps)) == 2


def test_a_chats_history_is_not_computed_again():
    question, reply = "q" * 40, "r" * 30
    model, decoder = reciting(f"u:{question}</s>\n\na:{reply}</s>\n\nu:more</s>\n\na:done")
    chat = [{"role": "user", "content": question}]
    assert model.predict([chat])[0].text == reply
    decoder.steps.clear()
    chat += [{"role": "assistant", "content": reply}, {"role": "user", "content": "more"}]
    assert model.predict([chat])[0].text == "done"
    assert decoder.steps[0] == [len("#\n\nu:more#\n\na:")]
    assert len(decoder.held) == 1


def test_samples_share_their_prompt_and_few_sequences_are_kept():
    texts = [letter * 50 for letter in "abcdefghijkl"]
    model, decoder = reciting(*texts)
    model.predict([texts[0][:40]], num_samples=3)
    assert decoder.steps[:2] == [[40], [1, 2, 2]]
    model.predict([text[:40] for text in texts])
    assert len(decoder.held) == 8


def test_right_guesses_save_steps_and_wrong_ones_do_no_harm():
    text = "one two three; one two three; one two four."
    model, decoder = reciting(text)
    decoder.texts.append(TOKENIZER.encode(text[:-5] + "three; one two").ids)
    assert model.predict([text[:18]], guess_tokens=6)[0].text == text[18:]
    assert len(decoder.steps) < 14


def test_a_failure_is_one_callers_alone():
    model, decoder = reciting("abcdef")
    good = model.stream("a")
    with pytest.raises(ModelError, match="NaN"):
        model.predict(["unknown"])
    assert "".join(good) == "bcdef"
    for error in (RuntimeError, KeyboardInterrupt):
        step, decoder.step = decoder.step, lambda _, error=error: (_ for _ in ()).throw(error)
        with pytest.raises(error):
            model.predict(["a", "ab"])
        decoder.step = step
        assert model.predict(["abc"])[0].text == "def"
    assert not decoder.held


def test_threads_share_steps():
    texts = [f"{number:02}" + "abcdefghij"[number % 10] * 60 for number in range(24)]
    model, _ = reciting(*texts)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda text: text[:2] + "".join(model.stream(text[:2])), texts)) == texts


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.7},
        {"temperature": 1.5, "top_k": 4},
        {"temperature": 1.0, "top_p": 0.7},
        {"temperature": 1.0, "top_p": 0.0},
        {"temperature": 2.0, "top_k": 6, "top_p": 0.8, "repetition_penalty": 2.0, "no_repeat_ngram_size": 2},
        {"temperature": 2.0, "top_k": 3, "no_repeat_ngram_size": 2},
    ],
)
def test_samples_follow_transformers_distribution(options):
    values, tokens = np.array([[0.5, 2, -1, 1.5, 0, 1, -0.5, 1.8]], np.float32), [3, 1, 2, 3]
    processors = {
        "repetition_penalty": generation.RepetitionPenaltyLogitsProcessor,
        "no_repeat_ngram_size": generation.NoRepeatNGramLogitsProcessor,
        "temperature": generation.TemperatureLogitsWarper,
        "top_k": generation.TopKLogitsWarper,
        "top_p": generation.TopPLogitsWarper,
    }
    chain = generation.LogitsProcessorList(kind(options[name]) for name, kind in processors.items() if name in options)
    expected = chain(torch.tensor([tokens]), torch.tensor(values)).softmax(1)[0].numpy()
    sampler = Sampler(GenerationOptions(seed=0, **options), 0)
    counts = Counter(sampler.choose(HostLogits(values), 0, tokens, ()) for _ in range(2000))
    assert sorted(counts) == np.flatnonzero(expected).tolist()
    np.testing.assert_allclose([counts[token] / 2000 for token in range(8)], expected, atol=0.03)


def test_an_option_of_sampling_turns_it_on_unless_the_temperature_is_zero():
    assert GenerationOptions().resolved({"temperature": 0.6}).temperature == 0
    assert GenerationOptions().resolved({"temperature": 0.6, "do_sample": True}).temperature == 0.6
    assert GenerationOptions(top_p=0.9).resolved({}).temperature == 1
    assert GenerationOptions(temperature=0, top_p=0.9).resolved({"do_sample": True}).temperature == 0


def scored_text(target):
    return TOKENIZER.decode(np.array(target.tokens)[target.scored].tolist(), skip_special_tokens=False)


def test_only_replies_and_their_ends_are_scored():
    chat = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "ABCD", strict=True)]
    prompts = reciting()[0].pipeline.prompts
    assert list(map(scored_text, prompts.targets(chat))) == ["B</s>D</s>"]
    assert list(map(scored_text, prompts.targets(Pair("Who? ", "Zed")))) == ["Zed</s>"]
    forgetful = TEMPLATE.replace("m.content", "m.content if loop.last or m.role == 'user'")
    assert list(map(scored_text, reciting(template=forgetful)[0].pipeline.prompts.targets(chat))) == ["B</s>", "D</s>"]


@pytest.mark.parametrize("length", [2, 8, 9, 12, 13, 30])
def test_windows_score_each_token_once(length):
    parts = list(Target(list(range(length)), [False] + [True] * (length - 1)).windows(8, 4))
    assert [x for part in parts for x, on in zip(part.tokens, part.scored, strict=True) if on] == list(range(1, length))
    assert max(len(part.tokens) for part in parts) <= 8


def test_data_is_read_in_its_usual_layouts(tmp_path):
    table = tmp_path / "alpaca.csv"
    table.write_bytes("\ufeffInstruction,Input,Output\r\nAdd,1 2,3\r\n\r\nGreet,,Hi\r\n".encode())
    assert read_examples(Data.of(table)) == [Pair("Add\n\n1 2", "3"), Pair("Greet", "Hi")]
    turns = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Ho"}]
    chats = Data.of(write_jsonl(tmp_path / "chats.jsonl", [{"conversations": turns}]))
    assert read_examples(chats) == [[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]]
    assert read_samples(chats).labelled


@pytest.mark.parametrize("record", [{"prompt": "Hi"}, {"messages": [{"role": "user", "content": "Hi"}]}])
def test_prompts_without_answers_serve_the_gate_but_not_training(tmp_path, record):
    data = Data.of(write_jsonl(tmp_path / "a.jsonl", [record]))
    assert not read_samples(data).labelled
    with pytest.raises(DataError, match="line 1 has a prompt and no answer"):
        read_examples(data)


def test_the_gate_watches_single_steps_through_the_cache():
    model, decoder = reciting("abcdefghijklmnopqrstuvwxyz")
    (seen,) = model.observe(["abcdefghijklmnopqrst"])
    assert decoder.steps == [[9]] + [[1]] * 11
    assert TOKENIZER.decode(seen.argmax(1).tolist()) == "jklmnopqrstu"
    assert not model.pipeline.agreement([seen], [np.roll(seen, 1, 0)])[0].passed


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_cache_takes_memory_for_tokens_held_and_gives_it_back():
    def megabytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 2**20

    gc.collect()
    cache, before = KvCache([(4, 64)] * 32), megabytes()
    sequence = cache.open(8192)  # 256 MB if it were full
    for array in cache.arrays:
        array[cache.slots[sequence], :, :512] = 1
    assert 12 < megabytes() - before < 24
    cache.close(sequence)
    assert megabytes() - before < 4
