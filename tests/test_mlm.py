import numpy as np
import pytest
import torch
import transformers

import taskzoo
from scripted import scripted_model
from taskzoo import DataError, InputError
from taskzoo.testing import tiny_checkpoint, tiny_tokenizer
from taskzoo_mlm.train import MaskedLoss


def filler(family, *liked):
    """Likes the special tokens best, then `liked` in order, then the token before the mask."""
    tokenizer = tiny_tokenizer(family)
    vocabulary = tokenizer.get_vocab()

    def script(tokens, at):
        logits = np.zeros(len(vocabulary) + 3)  # a padded head
        logits[vocabulary[tokens[at - 1]]] = 1
        logits[[vocabulary[token] for token in liked]] = np.linspace(5, 2, len(liked))
        logits[[*tokenizer.all_special_ids, -1]] = 6
        return logits

    return scripted_model("mlm", script, family, mask_token=tokenizer.mask_token, special_ids=tokenizer.all_special_ids)


def test_one_list_for_each_mask_in_order_without_special_tokens():
    model = filler("bert")
    two, one = model.predict(["X [MASK] ate a <mask>.", "Y [MASK]"], top_k=1)
    assert [[(x.token, x.text) for x in mask] for mask in two] == [
        [("X", "X X ate a <mask>.")],
        [("a", "X [MASK] ate a a.")],
    ]
    assert [[x.token for x in mask] for mask in one] == [["Y"]]
    (everything,) = model.predict(["[MASK]"], top_k=10**6)[0]
    assert len(everything) == len(tiny_tokenizer()) - 5


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("We baked <mask> today.", ["We baked b today.", "We baked er today."]),
        ("We baked<mask>", ["We baked b", "We bakeder"]),
        ("[MASK]\n (x)", ["b\n (x)", "er\n (x)"]),
        ("猫<mask>", ["猫b", "猫er"]),
    ],
)
def test_token_is_spliced_into_the_original_text(text, expected):
    ((candidates,),) = filler("roberta", "Ġb", "er").predict([text], top_k=2)
    assert [each.text for each in candidates] == expected


def test_piece_loses_its_marks():
    assert filler("bert", "##s").predict(["cat[MASK]"])[0][0][0].text == "cats"


def test_long_text_is_read_round_its_masks_only():
    model = filler("bert")
    (masks,) = model.predict(["x " * 600 + "Y [MASK] " + "x " * 600 + "Z [MASK]"], top_k=1)
    assert [mask[0].token for mask in masks] == ["Y", "Z"]
    middle, _ = model.pipeline.engine.rows
    assert 7 < middle.index("[MASK]") < 56


def test_many_masks_keep_their_order():
    letters = "ABCDEFG" * 80
    long, short = filler("bert").predict([" ".join(f"{x} [MASK]" for x in letters), "Y [MASK]"], top_k=1)
    assert "".join(mask[0].token for mask in [*long, *short]) == letters + "Y"


def test_targets_keep_their_probability_and_take_the_form_that_fits():
    model = filler("roberta", "Ġb", "c", "Ġc", "b")
    ((everything,),) = model.predict(["a <mask>"])
    (after_space,), (at_start,) = model.predict(["a <mask>", "<mask> a"], targets=["c", "b", "c"])
    assert [(x.token, x.score) for x in after_space] == [("b", everything[0].score), ("c", everything[2].score)]
    assert [x.token for x in at_start] == ["c", "b"]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("no mask", {}, "Input 0: it has no mask"),
        ("[MASK]", {"targets": ["Zorvanek"]}, "'Zorvanek' is not one ordinary token"),
        ("[MASK]", {"targets": ["猫"]}, "not one ordinary token"),
        ("[MASK] " * 5000, {}, "Split the text"),
    ],
    ids=["no mask", "several tokens", "unknown token", "too much"],
)
def test_bad_input(text, options, message):
    with pytest.raises(InputError, match=message):
        filler("bert").predict([text], **options)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("base"), "roberta", "AutoModelForMaskedLM")


def test_limit_leaves_out_the_offset_of_positions(base):
    model = taskzoo.load(base)
    assert model.max_length == 64  # of 66 position embeddings
    assert len(model.predict(["rain " * 600 + "<mask>"])[0][0]) == 5


def test_loss_equals_transformers_under_the_same_mask(base, tmp_path):
    text = "a quiet harbour at dawn with three boats"
    data = tmp_path / "text.txt"
    data.write_text(text)
    model, seen = taskzoo.load(base), []
    run = model.pipeline.engine.run
    model.pipeline.engine.run = lambda rows: seen.append(rows) or run(rows)
    scores = taskzoo.evaluate(model, data)
    masked = torch.tensor(seen[0].tokens["input_ids"])[None]
    whole = transformers.AutoTokenizer.from_pretrained(base)(text, return_tensors="pt")["input_ids"]
    assert (masked != whole).sum() == round(0.15 * (whole.shape[1] - 2))
    stock = transformers.AutoModelForMaskedLM.from_pretrained(base)
    loss = stock(masked, labels=whole.masked_fill(masked == whole, -100)).loss.item()
    assert [scores.metrics["loss"], scores.metrics["perplexity"]] == pytest.approx([loss, np.exp(loss)], rel=1e-4)
    assert taskzoo.evaluate(model, data) == scores


def test_top_k_accuracy(tmp_path):
    (tmp_path / "text.txt").write_text("X\nY\nZ\nZ\n")
    metrics = taskzoo.evaluate(filler("bert", "X", *"abcd", "Y", "Z"), tmp_path / "text.txt").metrics
    # Six ids that are no ordinary tokens come first.
    assert [metrics[f"top_{k}_accuracy"] for k in (1, 5, 10)] == [0, 0, 0.25]


def test_training_masks_anew_and_runs_the_head_on_chosen_tokens_only(base):
    torch.manual_seed(0)
    model, tokenizer = transformers.AutoModelForMaskedLM.from_pretrained(base), tiny_tokenizer("roberta")
    batch = dict(tokenizer(["rain " * 12, "sun"] * 20, padding=True, return_tensors="pt"))
    ordinary = batch["input_ids"] > 4
    loss, seen = MaskedLoss(model, tokenizer, 0.15), []
    (inputs, chosen), (_, again) = (loss.corrupt(batch["input_ids"], batch["attention_mask"]) for _ in range(2))
    assert (chosen != again).any() and not (chosen & ~ordinary).any()
    assert (inputs == batch["input_ids"])[~chosen].all()
    assert 0.7 < (inputs == tokenizer.mask_token_id).sum() / chosen.sum() < 0.9
    model.lm_head.decoder.register_forward_hook(lambda _, inputs, output: seen.append(output.shape[:-1].numel()))
    loss(model, batch).backward()
    assert 0.1 < seen[0] / ordinary.sum() < 0.2
    assert model.lm_head.dense.weight.grad.any() and model.roberta.encoder.layer[0].output.dense.weight.grad.any()


def test_packed_training_and_masks_in_data(base, tmp_path):
    data = tmp_path / "text.txt"
    data.write_text("rain and sun\n" * 40)
    options = {"eval_data": data, "max_steps": 20, "learning_rate": 3e-3}
    checkpoint = taskzoo.train("mlm", data, tmp_path / "a", base=base, pack=True, **options)
    assert checkpoint.after.value < checkpoint.before.value - 1
    data.write_text("rain\nand [MASK]\n")
    with pytest.raises(DataError, match="line 2 has the mask"):
        taskzoo.train("mlm", data, tmp_path / "b", base=base)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["distilbert/distilbert-base-uncased", "FacebookAI/roberta-base"])
def test_real_models(name):
    model = taskzoo.load(name)
    two, (baked,), (rain,) = model.predict(
        ["The [MASK] ate a [MASK].", "We baked <mask> today.", "rain " * 600 + "<mask>"]
    )
    assert model.max_length == 512 and len(two) == 2 and len(rain) == 5
    assert baked[0].text == f"We baked {baked[0].token} today."
    stock = transformers.pipeline("fill-mask", name, device="cpu")
    expected = stock(f"We baked {stock.tokenizer.mask_token} today.")
    assert [(x.token, x.score) for x in baked] == [
        (x["token_str"].strip(), pytest.approx(x["score"], abs=1e-4)) for x in expected
    ]
