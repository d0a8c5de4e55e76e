import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import taskzoo
from taskzoo import Rows, TextEncoder, assemble, equal_length_batches, windows
from taskzoo.testing import tiny_tokenizer

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)
texts = st.text("ab c.é猫🙂", max_size=30)


@pytest.fixture(scope="module", params=["bert", "roberta"])
def tokenizers(request):
    library = tiny_tokenizer(request.param, 17)
    return library, TextEncoder(library.backend_tokenizer.to_str(), 17)


@seeded
@given(st.lists(st.tuples(texts, texts), min_size=1, max_size=4))
def test_texts_and_pairs_equal_transformers(tokenizers, pairs):
    library, encoder = tokenizers
    firsts, seconds = map(list, zip(*pairs, strict=True))
    for rows, columns in ((encoder.texts(firsts), [firsts]), (encoder.pairs(firsts, seconds), [firsts, seconds])):
        expected = library(*columns, truncation=True)
        assert rows.lengths.tolist() == list(map(len, expected["input_ids"]))
        for name in expected.keys() - {"attention_mask"}:
            assert rows.tokens[name].tolist() == [token for row in expected[name] for token in row]


@pytest.mark.parametrize("text", ["a b " * 5000, " " * 5000 + "a b"])
def test_a_huge_text_is_cut_where_transformers_cuts_it(tokenizers, text):
    library, encoder = tokenizers
    with taskzoo.counting() as usage:
        assert encoder.texts([text]).tokens["input_ids"].tolist() == library(text, truncation=True)["input_ids"]
    assert usage.truncated == (len(library(text)["input_ids"]) > 17)


@pytest.mark.parametrize("sizes", [(200, 3), (3, 200), (200, 201), (201, 200), (20, 19), (19, 200)])
def test_a_huge_pair_is_cut_where_transformers_cuts_it(tokenizers, sizes):
    library, encoder = tokenizers
    for limit in (17, 18):  # with an odd room, the longer side keeps one more token
        encoder = TextEncoder(encoder.tokenizer.to_str(), limit)
        first, second = ("a " * sizes[0]).strip(), ("b " * sizes[1]).strip()
        expected = library(first, second, truncation=True, max_length=limit)["input_ids"]
        assert encoder.pairs([first], [second]).tokens["input_ids"].tolist() == expected


@seeded
@given(st.integers(0, 200), st.integers(1, 40), st.data())
def test_windows_cover_everything(count, size, data):
    found = windows(count, size, data.draw(st.integers(0, size - 1)))
    assert {token for window in found for token in window} == set(range(count))
    assert max(map(len, found)) <= size


@seeded
@given(st.lists(st.integers(1, 6), min_size=1, max_size=12), st.sampled_from(["item", "token", "position"]), st.data())
def test_batches_put_each_output_in_its_place(lengths, axis, data):
    ids = np.arange(sum(lengths))
    positions = np.array(data.draw(st.lists(st.sampled_from(ids.tolist()), min_size=1)))
    rows = Rows(np.array(lengths), {"input_ids": ids}, positions)

    def echo(feed):
        flat = feed["input_ids"].ravel()
        return feed["input_ids"][:, 0] if axis == "item" else flat if axis == "token" else flat[feed["positions"]]

    parts = ((batch.destination, echo(batch.feed)) for batch in equal_length_batches(rows, axis, 8))
    expected = {"item": rows.starts, "token": ids, "position": positions}[axis]
    assert assemble(rows, axis, parts).tolist() == expected.tolist()
