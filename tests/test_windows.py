"""Words, windows and metrics: what the encoder tasks share."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers

from taskzoo import TextEncoder
from taskzoo.metrics import bleu, kl_divergence, rouge
from taskzoo.pretrained import tokenizer_json
from taskzoo.samples.selections import calibration_questions, gate_questions
from taskzoo.testing import tiny_tokenizer
from taskzoo.windowing import Windows
from taskzoo.words import Words, word_spans

ENCODERS = {family: TextEncoder(tokenizer_json(tiny_tokenizer(family)), 16) for family in ("bert", "roberta")}


def words_of(tokenizer, text):
    tokens = tokenizer.encode(text, add_special_tokens=False)
    return Words.of(word_spans(text), tokens.offsets, tokens.word_ids), tokens


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Ola's 3rd  trip.", ["Ola", "'", "s", "3rd", "trip", "."]),
        ("Zoe\u0308 नमस्ते 서울에", ["Zoe\u0308", "नमस्ते", "서울에"]),
        ("去北京iPhoneです", ["去", "北", "京", "iPhone", "で", "す"]),
        ("\ufeffa\u200bb\r\n", ["a", "b"]),
    ],
)
def test_word_spans(text, expected):
    assert [text[start:end] for start, end in word_spans(text)] == expected


def test_sentencepiece_words_are_split_at_punctuation_and_between_ideographs():
    pieces = ["<unk>", "▁", "▁Os", "lo", ".", "北京", "去", "Ø", "ya"]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    text = "Oslo. 去北京 Øya"
    words, tokens = words_of(tokenizer, text)
    assert [text[a:b] for a, b in zip(words.starts, words.ends, strict=True)] == ["Oslo", ".", "去", "北京", "Øya"]
    assert [tokens.tokens[at] for at in words.first_tokens] == ["▁Os", ".", "▁", "北京", "▁"]


@given(st.sampled_from(sorted(ENCODERS)), st.text(max_size=40) | st.text("aé \n.猫🙂\u0301\u200d", max_size=20))
def test_words_are_in_order_and_hold_no_outer_space(family, text):
    words, _ = words_of(ENCODERS[family].tokenizer, text)
    assert (words.starts[1:] >= words.ends[:-1]).all() and (words.first_tokens[1:] > words.last_tokens[:-1]).all()
    assert all(text[a:b] and text[a:b] == text[a:b].strip() for a, b in zip(words.starts, words.ends, strict=True))


@given(st.lists(st.integers(0, 60), min_size=1, max_size=4), st.none() | st.integers(0, 6))
def test_windows_own_each_token_once(lengths, prefix):
    texts = [list(range(100, 100 + length)) for length in lengths]
    windows = Windows.of(ENCODERS["roberta"], texts, None if prefix is None else [[7] * prefix] * len(texts))
    assert windows.rows.lengths.max() <= 16
    assert [each.tolist() for each in windows.by_text(windows.rows.tokens["input_ids"])] == texts
    chosen = np.arange(sum(lengths))[::7]
    rows = windows.at(chosen)
    assert len(rows) <= len(chosen)
    assert rows.tokens["input_ids"][rows.positions].tolist() == [x for text in texts for x in text][::7]


def test_calibration_and_gate_questions_are_apart():
    assert len({each.question for each in gate_questions()}) >= 200
    assert not {x.context for x in gate_questions()} & {x.context for x in calibration_questions()}


def test_rouge_equals_the_library_on_english_and_keeps_other_scripts():
    from rouge_score.rouge_scorer import RougeScorer

    gold, text = "The running dogs' owner, aged 42", "a dog owner runs at 42"
    standard = RougeScorer(["rouge1", "rouge2", "rougeL"], use_stemmer=True).score(gold, text)
    assert list(rouge([text], [["no", gold]]).values()) == [each.fmeasure for each in standard.values()]
    assert rouge(["Αθήνα"], [["Αθήνα"]])["rouge_1"] == 1


def test_bleu_takes_any_number_of_references():
    assert bleu(["red old boat", "Oslo"], [["old boat", "a boat"], ["Oslo"]], max_order=1) == pytest.approx(0.75)


def test_kl_divergence():
    assert kl_divergence(np.log([0.5, 0.5]) + 9, np.log([0.25, 0.75])) == pytest.approx(0.5 * np.log(4 / 3))
