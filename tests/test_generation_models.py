"""Tiny decoders of each family, on both engines, against transformers."""

import json
import shutil
from functools import cache

import numpy as np
import onnx_ir as ir
import pytest
import torch
import transformers
from click.testing import CliRunner

import taskzoo
from taskzoo import Feed, InputError, ModelError, Rows
from taskzoo.cli.run import run
from taskzoo.testing import tiny_decoder
from taskzoo.testing.kit import QUICKLY, write_jsonl
from taskzoo_generation.prompts import Pair

FAMILIES = {
    "gpt2": {},
    "llama": {"tie_word_embeddings": True, "max_length": 320},
    # Normalised queries and keys, biases, a sliding window in one layer, and a head of its own.
    "qwen3": {"attention_bias": True, "use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
}
PROMPTS = ["Hi", "The old ferry left the pier at", "Ho", "one two three " * 5, "Zoë 猫"]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decoders")

    @cache
    def make(family, precision=None):
        if precision is None:
            return tiny_decoder(folder / family, family, **FAMILIES[family])
        return taskzoo.export(make(family), folder / f"{family}-{precision}", precision=precision, threads=1).path

    return make


@pytest.fixture(params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture(params=[None, "fp32"], ids=["torch", "onnx"])
def model(made, family, request):
    return taskzoo.load(made(family, request.param), threads=1)


@cache
def stock(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)


@cache
def stock_greedy(folder, prompt, **options):
    network, tokenizer = stock(folder)
    ids = torch.tensor([tokenizer(prompt)["input_ids"]])
    output = network.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, pad_token_id=2, **options)
    return tuple(output[0, ids.shape[1] :].tolist())


@pytest.mark.parametrize(
    "options",
    [{}, {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "min_new_tokens": 20}],
    ids=["plain", "rules"],
)
def test_greedy_equals_transformers_alone_and_batched(made, family, model, options):
    options = {"max_new_tokens": 20, **options}
    expected = [stock_greedy(made(family), prompt, **options) for prompt in PROMPTS]
    assert [model.predict([prompt], **options)[0].token_ids for prompt in PROMPTS] == expected
    results = model.predict(PROMPTS, **options)
    assert [result.token_ids for result in results] == expected
    assert [x.text for x in results] == stock(made(family))[1].batch_decode(expected, skip_special_tokens=True)


def test_a_seeded_sample_does_not_depend_on_its_neighbours(model):
    options = {"temperature": 1.0, "top_p": 0.95, "seed": 7, "max_new_tokens": 12}
    batched = model.predict(PROMPTS, num_samples=2, **options)
    assert [x.token_ids for x in batched] == [model.predict([each], **options)[0].token_ids for each in PROMPTS]
    assert all(result.others[0].token_ids != result.token_ids for result in batched)


def test_guesses_leave_the_output_unchanged(model, monkeypatch):
    decoder, sizes = model.pipeline.engine, []
    expected = [model.predict([prompt], max_new_tokens=40)[0] for prompt in PROMPTS]
    step = decoder.step
    monkeypatch.setattr(decoder, "step", lambda feeds: sizes.append(feeds[0].logits) or step(feeds))
    assert [model.predict([prompt], max_new_tokens=40, guess_tokens=4)[0] for prompt in PROMPTS] == expected
    assert max(sizes) > 1


def test_run_gives_logits_at_chosen_positions(made, family, model):
    rows = [[5, 9, 200, 31], [7], list(range(10, 40))]
    with torch.no_grad():
        expected = torch.cat([stock(made(family))[0](torch.tensor([row])).logits[0] for row in rows]).numpy()
    positions = np.array([34, 0, 4, 3, 20])
    np.testing.assert_allclose(model.pipeline.engine.run(Rows.of(rows).at(positions)), expected[positions], atol=1e-4)


@pytest.mark.parametrize("precision", [None, "fp32"])
def test_the_cache_survives_any_order_of_use(made, precision):
    """Forks, cuts and steps of random groups, which move sequences between slots and make the cache grow."""
    decoder, random, held = (
        taskzoo.load(made("llama", precision), threads=2).pipeline.engine,
        np.random.default_rng(0),
        {},
    )
    for turn in range(48):
        if turn == 30 and precision:
            decoder.warm_up()  # from here on, large steps are shared out among the threads
        if len(held) < 3 or turn % 3 == 0:
            held[decoder.open(320 if turn > 30 else 200)] = []
        chosen = random.permutation(list(held)).tolist()
        source, length = chosen[0], len(held[chosen[0]]) // 2
        if turn % 4 == 0 and length:
            held[decoder.fork(source, length, 200)] = held[source][:length]
        elif turn % 7 == 0 and length:
            decoder.truncate(source, length)
            del held[source][length:]
        elif turn % 5 == 4:
            decoder.close(chosen[-1])
            del held[chosen.pop()]
        feeds = [Feed(x, random.integers(5, 300, random.choice([1, 1, 1, 3])).tolist(), 1) for x in chosen[:10]]
        logits = decoder.step(feeds)
        for row, feed in enumerate(feeds):
            held[feed.sequence] += feed.tokens
            with torch.no_grad():
                expected = stock(made("llama"))[0](torch.tensor([held[feed.sequence]])).logits[0, -1]
            np.testing.assert_allclose(logits.whole(row), expected, atol=1e-4)
    assert len(held) > 16


def test_a_prompt_of_several_chunks(made):
    prompt = "abcdefghij" * 29
    (result,) = taskzoo.load(made("llama", "fp32")).predict([prompt], max_new_tokens=8)
    assert result.prompt_tokens > 258
    assert result.token_ids == stock_greedy(made("llama"), prompt, max_new_tokens=8)


def test_perplexity_equals_transformers_with_a_sliding_window(made, tmp_path):
    network, tokenizer = stock(made("gpt2"))
    text = "The old ferry left the pier at noon, and it rained. " * 5
    ids, total = torch.tensor(tokenizer(text)["input_ids"]), 0.0
    assert len(ids) > 150
    for place in range(1, len(ids)):
        start = 0 if place < 96 else (place - 48) // 48 * 48
        with torch.no_grad():
            total -= network(ids[None, start:place]).logits[0, -1].log_softmax(0)[ids[place]].item()
    scores = taskzoo.evaluate(made("gpt2", "fp32"), write_jsonl(tmp_path / "a.jsonl", [{"text": text}]))
    assert scores.metrics["perplexity"] == pytest.approx(np.exp(total / (len(ids) - 1)), rel=1e-4)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_int8_passes_the_gate_and_stores_tied_weights_once(made, family):
    path = made(family, "int8")
    assert all(measure.passed for measure in taskzoo.verify(path))
    vocabulary = len(stock(made(family))[1])
    for precision in ("fp32", "int8"):
        values = ir.load(made(family, precision) / "model.onnx").graph.initializers.values()
        assert sum(sorted(value.shape) == [64, vocabulary] for value in values) == 1
    model = taskzoo.load(path)
    results = model.predict(PROMPTS, max_new_tokens=20)
    assert results == [model.predict([prompt], max_new_tokens=20)[0] for prompt in PROMPTS]


def test_attention_takes_in_the_rotation(made):
    operators = {node.op_type for node in ir.load(made("llama", "fp32") / "model.onnx").graph}
    assert "GroupQueryAttention" in operators
    assert not operators & {"RotaryEmbedding", "Transpose", "Sigmoid"}


def test_run_streams_the_plain_text(made):
    path = made("llama", "fp32")
    done = CliRunner().invoke(run, [str(path), "Hi", "--max-new-tokens", "9", "--chat"])
    expected = taskzoo.load(path).predict([[{"role": "user", "content": "Hi"}]], max_new_tokens=9)[0].text
    assert done.stdout_bytes.decode() == expected + "\n"


def test_a_chat_is_tokenised_as_transformers_does(made):
    chat = [{"role": "user", "content": "Name a fruit."}]
    tokens = taskzoo.load(made("llama", "fp32")).pipeline.prompts.tokens(chat)
    assert tokens == stock(made("llama"))[1].apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    assert tokens.count(0) == 1
    with pytest.raises(InputError, match="no chat template"):
        taskzoo.load(made("gpt2", "fp32")).predict([chat])


def test_the_models_own_defaults_and_every_end_id_apply(made, tmp_path):
    plain = stock_greedy(made("llama"), "Hi", max_new_tokens=9, repetition_penalty=1.5)
    folder = shutil.copytree(made("llama"), tmp_path / "model")
    settings = {"eos_token_id": [2, plain[5]], "repetition_penalty": 1.5, "max_new_tokens": 4}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    model = taskzoo.load(folder)
    assert model.predict(["Hi"])[0].token_ids == plain[:4]
    (result,) = model.predict(["Hi"], max_new_tokens=9)
    assert (result.token_ids, result.finish_reason) == (plain[:6], "stop")


def test_a_model_without_a_kv_cache_is_refused(tmp_path):
    with pytest.raises(ModelError, match="not a plain attention decoder"):
        taskzoo.load(tiny_decoder(tmp_path, "mamba"))


def test_the_end_token_is_learnt_where_it_also_pads(tmp_path):
    base = tiny_decoder(tmp_path / "base", "gpt2", pad_token_id=2, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    data = tmp_path / "answers.txt"
    data.write_text("Yes.\nNot today, thanks.\n")
    results = taskzoo.load(taskzoo.train("generation", data, tmp_path / "out", base=base, **QUICKLY)).predict(
        ["Y", "N"]
    )
    assert [(x.text, x.finish_reason) for x in results] == [("es.", "stop"), ("ot today, thanks.", "stop")]


def test_lora_learns_replies_and_is_merged(made, tmp_path):
    chats = [[{"role": "user", "content": a}, {"role": "assistant", "content": b}] for a, b in ("ab", "cd")]
    data = write_jsonl(tmp_path / "chats.jsonl", [{"messages": chat} for chat in chats])
    options = {**QUICKLY, "learning_rate": 1e-2, "lora_rank": 4}
    trained = taskzoo.train("generation", data, tmp_path / "out", base=made("qwen3"), eval_data=data, **options)
    assert trained.after.metrics["rouge_l"] == 1 > trained.before.metrics["rouge_l"]
    before, after = (stock(each)[0].state_dict() for each in (made("qwen3"), trained.path))
    assert before.keys() == after.keys()
    changed = {name.split(".")[-2] for name in before if not torch.equal(before[name], after[name])}
    assert changed == {f"{each}_proj" for each in ("q", "k", "v", "o", "gate", "up", "down")}


def test_a_pair_is_scored_on_its_completion_and_end(made):
    (scored,) = taskzoo.load(made("gpt2", "fp32")).likelihood([Pair("Who?", "Zed")])
    network, tokenizer = stock(made("gpt2"))
    ids = torch.tensor([[*tokenizer("Who?Zed")["input_ids"], 2]])
    labels = ids.masked_fill(torch.arange(ids.shape[1]) < 4, -100)
    assert scored.tokens == 4
    assert -scored.log_probability / 4 == pytest.approx(network(ids, labels=labels).loss.item(), rel=1e-4)


@pytest.mark.hub
def test_smol_pitfalls():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = taskzoo.load(name)
    (result,) = model.predict(["Name a fruit."], chat=True)
    assert result.finish_reason == "stop"
    chat = [{"role": "user", "content": "Name a fruit."}]
    prompt = stock(name)[1].apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    assert result.token_ids == stock_greedy(name, prompt, max_new_tokens=128)
    pieces = list(model.stream("Repeat: 🦉 猫 🦉 猫 🦉 猫 🦉", max_new_tokens=12, stop="\n"))
    assert "猫" in "".join(pieces)
    assert not any("\ufffd" in piece for piece in pieces[:-1])


@pytest.mark.hub
def test_gpt_pitfalls():
    name = "distilbert/distilgpt2"
    model = taskzoo.load(name)
    results = model.predict(PROMPTS[:2], max_new_tokens=12)
    assert [x.token_ids for x in results] == [stock_greedy(name, each, max_new_tokens=12) for each in PROMPTS[:2]]
    assert "".join(model.stream("1, 2, 3, 4,", stop="6, 7")) == " 5, "
    assert "".join(model.stream("1, 2, 3, 4,", stop="6, x", max_new_tokens=4)) == " 5, 6,"
    (result,) = model.predict([" rain" * 1020], max_new_tokens=20)
    assert (result.completion_tokens, result.finish_reason) == (4, "length")
