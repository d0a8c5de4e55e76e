"""The held-out split, the store of examples, and the quick paths, each against the plain way."""

import json
import tracemalloc

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from taskzoo import TEXT, Data
from taskzoo.fitting.holdout import Census
from taskzoo.fitting.quick import can_unpad, dropout, hidden_at, quickened
from taskzoo.fitting.store import blocks, by_length, shuffled, stored, text_chunks
from taskzoo.testing import tiny_checkpoint
from taskzoo_ner.data import read_corpus
from taskzoo_qa.data import read_examples


def sides(path, read, share=0.1, seed=0):
    census = Census(Data.of(path), seed)
    read(census.data)
    found = census.split(share)
    return found and (read(found[0]), read(found[1]))


def texts(data):
    return [each.values["text"] for each in data.records(TEXT)]


def test_the_split_follows_the_seed_and_keeps_repeats_on_one_side(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("".join(f"line {n % 1500}\n" for n in range(3000)))
    trained, held = sides(path, texts)
    assert (len(trained), len(held)) == (2700, 300) and not set(trained) & set(held)
    assert sides(path, texts)[1] == held != sides(path, texts, seed=1)[1]
    assert sides(path, texts, share=0.002) is None
    path.write_text("same\n" * 500)
    assert sides(path, texts) is None


@pytest.mark.parametrize("nested", [False, True])
def test_a_context_stays_on_one_side(tmp_path, nested):
    asked = [{"question": f"Why {n}?", "answers": [{"text": "It", "answer_start": 0}]} for n in range(4)]
    paragraphs = [{"context": f"It rained {n} times.", "qas": asked} for n in range(50)]
    flat = [{"context": each["context"], **one} for each in paragraphs for one in asked]
    path = tmp_path / "a.json"
    path.write_text(json.dumps({"data": [{"paragraphs": paragraphs}]} if nested else flat))
    trained, held = sides(path, lambda data: [each.input["context"] for each in read_examples(data)])
    assert (len(trained), len(held)) == (180, 20) and not set(trained) & set(held)


def test_a_conll_file_is_split_by_sentence(tmp_path):
    path = tmp_path / "a.conll"
    path.write_text("".join(f"Ola\tB-PER\nsaw\tO\n{n}\tO\n\n" for n in range(100)))
    trained, held = sides(path, lambda data: [each.input[2] for each in read_corpus(data).examples])
    assert len(held) == 10 and sorted(map(int, trained + held)) == list(range(100))


@pytest.mark.parametrize("count", [1, 2, 255, 256, 257, 5000])
def test_an_epoch_has_every_example_once(count):
    order = list(shuffled(count, 0, 0))
    assert sorted(order) == list(range(count)) == sorted(by_length(iter(order), lambda n: n % 7, 8, 0))
    if count > 2:
        assert order == list(shuffled(count, 0, 0)) != list(shuffled(count, 0, 1))
        assert abs(torch.corrcoef(torch.tensor([order, list(range(count))]).double())[0, 1]) < 4 / count**0.5


def test_batches_by_length_need_little_padding():
    order = list(by_length(shuffled(800, 0), lambda n: n, 8, 0))
    assert max(max(order[at : at + 8]) - min(order[at : at + 8]) for at in range(0, 800, 8)) < 60


def test_blocks_hold_every_token():
    assert list(blocks([[1, 2], [3, 4, 5, 6, 7], []], 3)) == [[1, 2, 3], [4, 5, 6], [7]]
    assert list(blocks([[1, 2], [3, 4, 5]], 3, overlap=1)) == [[1, 2, 3], [3, 4, 5]]


def test_long_texts_are_tokenised_a_few_at_a_time():
    texts = ["a" * 400_000] * 4 + ["b"] * 2000
    assert [len(chunk) for chunk in text_chunks(texts)] == [3, 1024, 977]


def test_ten_times_the_examples_need_no_more_memory(tmp_path):
    def peak(count):
        tracemalloc.start()
        with stored(({"input_ids": [n] * 20} for n in range(count)), tmp_path) as store:
            assert all(store[n] == {"input_ids": [n] * 20} for n in shuffled(count, 0))
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    assert peak(30_000) < 1.5 * peak(3_000)


DECODERS = {"gpt2": {}, "llama": {"num_key_value_heads": 2, "head_dim": 16}}


@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta", "xlm-roberta", "mpnet", "modernbert", *DECODERS])
def test_no_padding_gives_the_gradients_of_padding(tmp_path, family):
    auto = "AutoModelForCausalLM" if family in DECODERS else "AutoModelForSequenceClassification"
    folder = tiny_checkpoint(tmp_path, family, auto, 200, **DECODERS.get(family, {}))
    model = getattr(transformers, auto).from_pretrained(folder)
    mask = (torch.arange(200) < torch.tensor([[9], [200], [1], [120], [9], [30]])).long()
    ids = torch.randint(5, 200, mask.shape, generator=torch.Generator().manual_seed(0)).where(mask.bool(), 1)
    labels = ids.where(mask.bool(), -100) if family in DECODERS else torch.tensor([0, 1, 1, 0, 1, 0])
    extra = {"token_type_ids": ids % 2} if family == "bert" else {"use_cache": False} if family in DECODERS else {}
    seen = []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].numel()))

    def gradients():
        loss = model(input_ids=ids, attention_mask=mask, labels=labels, **extra).loss
        return torch.autograd.grad(loss, list(model.parameters()), allow_unused=True, materialize_grads=True)

    expected = gradients()
    with quickened(model):
        torch.testing.assert_close(gradients(), expected, rtol=1e-3, atol=1e-5)
    unpadded = family not in ("mpnet", "modernbert")
    assert seen[-1] == (mask.sum() if unpadded else mask.numel()) and can_unpad(model.base_model) == unpadded
    assert not any("forward" in vars(each) for each in model.modules())


@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta", "mpnet"])
def test_the_last_layer_skips_tokens_that_are_not_read_and_keeps_the_gradients(tmp_path, family):
    model = transformers.AutoModel.from_pretrained(tiny_checkpoint(tmp_path, family))
    mask = (torch.arange(20) < torch.tensor([[9], [20], [3]])).long()
    batch = {"input_ids": torch.arange(5, 65).view(3, 20).where(mask.bool(), 1), "attention_mask": mask}
    chosen = mask.bool() & (batch["input_ids"] % 5 == 0)

    def gradients():
        with FlopCounterMode(display=False) as counter:
            hidden = hidden_at(model, batch, chosen)
        found = torch.autograd.grad(hidden.sin().sum(), list(model.parameters()), materialize_grads=True)
        return found, counter.get_total_flops()

    expected, _ = gradients()
    with quickened(model):
        found, work = gradients()
        chosen = mask.bool()
        assert (work < 0.85 * gradients()[1]) == (family != "mpnet")
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)
    assert not any("forward" in vars(each) for each in model.modules())


def test_dropout_drops_its_share_keeps_the_mean_and_follows_the_seed():
    values = torch.ones(301, 333)
    torch.manual_seed(0)
    first, second = dropout(values, 0.1), dropout(values, 0.1)
    assert (first == 0).float().mean() == pytest.approx(0.1, abs=0.005) and first.mean() == pytest.approx(1, abs=0.005)
    torch.manual_seed(0)
    assert dropout(values, 0.1).equal(first) and not first.equal(second)
