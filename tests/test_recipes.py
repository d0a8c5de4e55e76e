"""Recipes, tokenizers, and models from nothing."""

import json
import random
import re
import resource
import shlex
import signal
import tomllib
from itertools import product

import pytest
import torch
import transformers
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.optim.optimizer import register_optimizer_step_post_hook

import taskzoo
from taskzoo import InputError, training
from taskzoo.fitting import recipe
from taskzoo.fitting.stage import to_toml
from taskzoo.fitting.tokenizer import learn, train_tokenizer
from taskzoo.host import Host
from taskzoo.testing import tiny_checkpoint, tiny_tokenizer
from taskzoo_mlm.train import _joined
from taskzoo_mlm.train_options import MlmTrainOptions

ANIMALS, VERBS = ("kato", "hundo", "ĉevalo", "birdo", "muso", "bovo"), ("vidas", "aŭdas", "ŝatas", "trovas")
SENTENCES = [f"la {a} {verb} la {b}n" for a, verb, b in product(ANIMALS, VERBS, ANIMALS)]
TINY = {"layers": 1, "heads": 2, "width": 32, "learning_rate": 1.5e-2}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "text.txt"
    path.write_text("\n".join(SENTENCES), "utf-8")
    return path


def planned(tmp_path, text, task="ner", settings=None, **given):
    (tmp_path / "recipe.toml").write_bytes(text.encode())
    return recipe.plan(task, recipe.read(task, tmp_path / "recipe.toml"), given, settings or {})


CHAIN = """
data = "gold.conll"
columns = { tags = 2 }
base = "owner/model"
seed = 3
pack = true
[[stage]]
name = "adapt"
task = "mlm"
data = ["text.txt", "hf:owner/set:train"]
epochs = 5
[[stage]]
name = "alone"
base = "@base"
[[stage]]
name = "tuned"
base = "@adapt"
"""


def test_a_chain_inherits_its_top_level_and_is_overridden(tmp_path):
    text = "\ufeff" + CHAIN.replace("\n", "\r\n")
    adapt, alone, tuned = stages = planned(tmp_path, text, settings={"tuned.epochs": "7"}, batch_size=2)
    assert adapt.data.sources == (str(tmp_path / "text.txt"), "hf:owner/set:train") and not adapt.data.columns
    assert alone.data.sources == (str(tmp_path / "gold.conll"),) and alone.data.columns == {"tags": "2"}
    assert [each.base for each in stages] == ["owner/model", "owner/model", "@adapt"] and adapt.options.pack
    assert [(x.options.epochs, x.options.seed, x.options.batch_size) for x in stages] == [
        (5, 3, 2),
        (3, 3, 2),
        (7, 3, 2),
    ]
    assert tuned.following({"adapt": tmp_path}).base == str(tmp_path)
    assert planned(tmp_path, to_toml(stages)) == stages
    for key, value in {"data": "unused", "base": "unused", "columns": {"tags": "3"}}.items():
        with pytest.raises(InputError, match=f"Every stage has its own {key}"):
            planned(tmp_path, to_toml(stages), **{key: value})
    assert not planned(tmp_path, CHAIN, data=("other.conll",))[1].data.columns


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        ("", {}, "holds no settings"),
        ("epochs = ", {}, "not valid TOML"),
        ('data = "a"\nepoch = 1', {}, "Unknown option 'epoch'"),
        ('data = "a"\nepochs = "three"', {}, "'epochs' must be a number"),
        ("data = 3", {}, "'data' must be text"),
        ('data = "a"\ncolumns = "text"', {}, "columns must be a table"),
        ('data = "a"\ntask = "qa"', {}, "train qa"),
        ("[stage]\nepochs = 1", {}, r"\[\[stage\]\]"),
        ("epochs = 1", {}, "--data FILE"),
        (CHAIN.replace("@adapt", "@tuned"), {}, "Stage 'tuned': @tuned names no earlier stage"),
        (CHAIN.replace("alone", "tuned"), {}, "cannot be named 'tuned'"),
        (CHAIN.replace("alone", "../up"), {}, "cannot be named"),
        (CHAIN.replace("epochs = 5", 'size = "tiny"'), {}, "has no base"),
        (CHAIN, {"adapt.data": []}, "--set adapt.data=FILE"),
        (CHAIN, {"epochs": "1"}, "names no stage"),
        (CHAIN, {"tuned.pack": "true"}, "Stage 'tuned': Unknown option 'pack'"),
        (CHAIN, {"tuned.task": "qa"}, "task cannot be set"),
        (CHAIN.replace("alone", "Tuned"), {}, "cannot be named 'tuned'"),
        (CHAIN.replace("seed", "batch-size = 1\nbatch_size"), {}, "gives batch_size twice"),
        (CHAIN.replace('"owner/model"', "3").replace("epochs = 5", 'base = "a"'), {}, "'base' must be text"),
        (r'data = "C:\users\a.csv"', {}, "'single quotes'"),
        (r'data = "a\u0000"', {}, "NUL"),
        pytest.param("epochs = " + "[" * 5000, {}, "not valid TOML", id="deep"),
        pytest.param("epochs = " + "9" * 5000, {}, "not valid TOML", id="long number"),
        pytest.param("#" * (recipe.MOST_CHARS + 1), {}, "no recipe", id="long file"),
    ],
)
def test_a_bad_recipe_is_named(tmp_path, text, settings, message):
    with pytest.raises(InputError, match=message):
        planned(tmp_path, text, settings=settings)


def test_a_flag_for_the_warm_up_displaces_a_recipes_steps(tmp_path):
    text = 'data = "a"\nwarmup_steps = 100\n[[stage]]\n[[stage]]\nwarmup_steps = 50'
    assert [each.options.warmup_steps for each in planned(tmp_path, text)] == [100, 50]
    assert [each.options.warmup_steps for each in planned(tmp_path, text, warmup=0.2)] == [None, None]


def test_paths_in_a_list_hold_wherever_the_recipe_is_read(tmp_path, monkeypatch):
    (tmp_path / "silver").mkdir()
    (stage,) = planned(tmp_path, 'data = "a"\nsilver_data = ["./silver"]', "embedding")
    assert stage.options.silver_data == (str(tmp_path / "silver"),)
    monkeypatch.chdir(tmp_path)
    (stage,) = planned(tmp_path, 'data = "a"', "embedding", silver_data=["silver"])
    assert stage.settings()["silver_data"] == [str(tmp_path / "silver")]
    assert planned(tmp_path, 'data = ""')[0].data.sources == ("",)  # and not the recipe's whole folder


WORDS = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"), min_size=1, max_size=8)
STAGES = st.fixed_dictionaries(
    {"data": st.lists(WORDS, min_size=1, max_size=2)},
    optional={
        "eval_data": WORDS,
        "base": WORDS.map("owner/{}".format),
        "columns": st.dictionaries(WORDS, WORDS, max_size=2),
        "max_length": st.integers(1, 10**4),
        "learning_rate": st.floats(0, 1e30),
        "matryoshka": st.lists(st.integers(1, 999), max_size=3),
        "keep": st.sampled_from(["best", "last"]),
        "tensorboard": st.booleans(),
    },
)


@settings(derandomize=True, database=None, max_examples=40, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(STAGES, min_size=1, max_size=3))
def test_a_resolved_recipe_keeps_every_setting(tmp_path, tables):
    for table in tables:
        table |= {
            key: [f"{tmp_path}/x{x.replace('/', '')}" for x in table[key]] for key in {"data", "eval_data"} & {*table}
        }
    stages = recipe.plan("embedding", {"stage": tables}, {}, {})
    assert planned(tmp_path, to_toml(stages), "embedding") == stages


def test_a_damaged_recipe_is_planned_or_refused(tmp_path):
    values = ['""', '"~nobody-here/a"', '"@base"', '"@"', '"./"', f'"{"a" * 5000}"', "-1", "0", "9" * 400, "nan", "inf"]
    values += ["true", "[]", "[[1]]", '["a", 1]', "{}", "{ a = [] }", "2020-01-01", "07:00:00"]
    keys = [
        "task",
        "name",
        "base",
        "data",
        "eval_data",
        "columns",
        "max_length",
        "epochs",
        "stage",
        "size",
        "tokenizer",
    ]
    chance, planned_count = random.Random(0), 0
    for _ in range(400):
        lines = CHAIN.splitlines()
        at, key = chance.randrange(len(lines)), chance.choice(keys)
        lines[at : at + chance.randrange(3)] = [f"{key} = {chance.choice(values)}"]
        try:
            stages = planned(
                tmp_path, "\n".join(lines), settings={f"tuned.{key}": chance.choice(values)} if at < 3 else {}
            )
        except taskzoo.TaskzooError:
            continue
        assert len(tomllib.loads(to_toml(stages)).get("stage", [0])) == len(stages)
        planned_count += 1
    assert planned_count > 10


def test_a_chain_finds_a_missing_base_before_it_trains(corpus, tmp_path):
    (tmp_path / "chain.toml").write_text('[[stage]]\nsize = "tiny"\n[[stage]]\nbase = "./typo"')
    with register_optimizer_step_post_hook(pytest.fail), pytest.raises(taskzoo.ModelError, match="typo"):
        taskzoo.train("mlm", corpus, tmp_path / "out", recipe=tmp_path / "chain.toml")


def test_every_shipped_recipe_is_valid_listed_and_has_a_page(command, request):
    listed = command("train", "--list-recipes").stdout
    found = [(task, name, path) for task in Host().names("task") for name, path in recipe.shipped(task).items()]
    assert len(found) >= 5
    for task, name, path in found:
        stages = tomllib.loads(path.read_text("utf-8")).get("stage", [])
        settings = {f"{each['name']}.data": "a.txt" for each in stages if each.get("data") == []}
        assert recipe.plan(task, recipe.read(task, name), {"data": ["a.txt"]}, settings)
        assert name in listed and (request.config.rootpath / "docs" / "recipes" / f"{name}.md").exists()


def test_every_train_command_in_the_docs_makes_a_plan(command, request, tmp_path, monkeypatch):
    docs, plans = request.config.rootpath / "docs", []
    pages = [docs / "training.md", docs / "embedding.md", docs / "mlm.md", *docs.glob("recipes/*.md")]
    text = "".join(page.read_text("utf-8") for page in pages).replace("\\\n", "")
    (tmp_path / "chain.toml").write_text(re.search("```toml(.*?)```", text, re.DOTALL)[1])
    monkeypatch.chdir(tmp_path)
    for name in ("_run", "_run_chain"):
        monkeypatch.setattr(training, name, lambda *x, **_: plans.append(x) or taskzoo.Checkpoint(x[1], 0, None, None))
    lines = re.findall(r"^    taskzoo (train .*)", text, re.MULTILINE)
    for line in lines:
        result = command(*shlex.split(line))
        assert result.exit_code == 0, f"{line}: {result.stderr}"
    assert len(plans) == len(lines) > 30


def test_packing_keeps_every_word_and_begins_some_blocks_as_an_input_begins():
    encoder = taskzoo.TextEncoder(tiny_tokenizer("roberta").backend_tokenizer.to_str(), 64)
    texts = [" ".join(["rain"] * (1 + n % 5) + [str(n)]) for n in range(200)]
    found = [encoder.tokenizer.decode(run) for run in _joined(encoder, texts, 40)]
    assert "".join(found).replace(" ", "") == "".join(texts).replace(" ", "")
    assert all(32 <= len(run) <= 40 for run in list(_joined(encoder, texts, 40))[:-1])
    assert sum(text.startswith("rain") for text in found) > len(found) / 4


def test_the_classic_roberta_has_84_million_weights(monkeypatch, tmp_path):
    (stage,) = recipe.plan("mlm", recipe.read("mlm", "roberta-from-nothing"), {"data": ["a.txt"]}, {})
    made = []
    tokenizer = type("Full", (), {"__len__": lambda _: 52_000, "save_pretrained": lambda *_: None})()
    vars(tokenizer).update(pad_token_id=1, bos_token_id=0, eos_token_id=2)
    monkeypatch.setattr("taskzoo.fitting.scratch.tokenizer_for", lambda *_, **__: tokenizer)
    monkeypatch.setattr(transformers.RobertaForMaskedLM, "save_pretrained", lambda model, _: made.append(model))
    with torch.device("meta"):
        stage.options.write_untrained(stage.data, tmp_path, stage.max_length)
    assert made[0].num_parameters() == 83_504_416 and made[0].config.max_position_embeddings == 514


def test_a_tokenizer_is_measured_against_another_and_opens_in_transformers(corpus, tmp_path, edge_command):
    other = tiny_checkpoint(tmp_path / "other", "roberta")
    flags = ["--data", corpus, "-o", tmp_path / "new", "--special-token", "<sep>", "--compare", other, "--json"]
    report = json.loads(edge_command("tokenizer", "train", *flags).stdout)
    assert (report["measured_on"], report["words"], report["tokens_per_word"]) == ("held-out data", 14 * 5, 1)
    assert report["others"][str(other)] > 2
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "new")
    assert tokenizer.tokenize("la <mask><sep>", add_special_tokens=True)[2:] == [" <mask>", "<sep>", "</s>"]
    assert tokenizer.decode(tokenizer("Ĉu 猫 🦉?")["input_ids"], skip_special_tokens=True) == "Ĉu 猫 🦉?"
    assert len(tokenizer) == report["vocab_size"] and tokenizer.pad_token_id == 1


def test_a_tokenizer_keeps_its_limits(corpus, tmp_path):
    assert train_tokenizer(corpus, tmp_path / "a", vocab_size=270, compare=[]).vocab_size == 270
    assert train_tokenizer(corpus, tmp_path / "b", min_frequency=1000, compare=[]).vocab_size == 261
    with pytest.raises(InputError, match="from 261"):
        train_tokenizer(corpus, tmp_path / "c", vocab_size=100, compare=[])
    with pytest.raises(taskzoo.OutputError, match="--overwrite"):
        train_tokenizer(corpus, tmp_path / "a", compare=[])
    with pytest.raises(InputError, match="cannot be shared by 12 heads"):
        MlmTrainOptions(width=100)
    with pytest.raises(InputError, match="Lower --layers or --width"):
        MlmTrainOptions(width=24 * 10**4)


def test_a_huge_word_is_learnt_in_parts_and_read_whole():
    tokenizer = learn(["a" * 5000], 300)
    assert max(map(len, tokenizer.get_vocab())) == 256
    assert len(tokenizer.pre_tokenizer.pre_tokenize_str("a" * 5000)) == 1


def test_a_full_disk_leaves_the_earlier_tokenizer(corpus, tmp_path):
    train_tokenizer(corpus, tmp_path / "a", vocab_size=270, compare=[])
    before, usual = (tmp_path / "a/tokenizer.json").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, usual[1]))
    try:
        with pytest.raises(taskzoo.OutputError, match="Free some space"):
            train_tokenizer(corpus, tmp_path / "a", compare=[], overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert (tmp_path / "a/tokenizer.json").read_bytes() == before and len(list(tmp_path.iterdir())) == 1


def test_a_chain_goes_from_text_to_a_tagger_and_resumes_after_its_first_stage(corpus, tmp_path, command):
    tags = ("DET", "NOUN", "VERB", "DET", "NOUN")
    tagged = ("".join(f"{w}\t{t}\n" for w, t in zip(x.split(), tags, strict=True)) for x in SENTENCES)
    (tmp_path / "pos.conll").write_text("\n".join(tagged), "utf-8")
    sets = [x for key, value in {**TINY, "data": corpus}.items() for x in ("--set", f"mlm.{key}={value}")]
    flags = ["train", "ner", "--recipe", "pos-from-nothing", "--data", tmp_path / "pos.conll", "-o", tmp_path / "out"]
    flags += [*sets, "--set", "pos.learning_rate=5e-3", "--max-steps", 30, "--batch-size", 16]
    steps = []

    def count(*_):
        steps.append(None)
        if len(steps) == 35:
            signal.raise_signal(signal.SIGINT)

    with register_optimizer_step_post_hook(count):
        assert "needs --device cuda" in command(*flags, "--set", "pos.precision=fp16").stderr
        assert "'mlm' was begun with another seed" in command(*flags, "--resume", "--set", "mlm.seed=1").stderr
        assert command(*flags, "--resume").exit_code == 130
        result = json.loads(command(*flags, "--resume", "--json").stdout)
    assert len(steps) == 60 and result["after"]["metrics"]["accuracy"] == 1
    mlm = result["stages"]["mlm"]
    assert mlm["after"]["metrics"]["loss"] < mlm["before"]["metrics"]["loss"] / 2
    model = taskzoo.load(tmp_path / "out/stages/mlm")
    assert model.max_length == 128
    assert model.predict(["la kato vidas <mask> hundon"])[0][0][0].token.strip() == "la"
    assert [each["name"] for each in tomllib.loads((tmp_path / "out/recipe.toml").read_text())["stage"]] == [
        "mlm",
        "pos",
    ]


@pytest.mark.parametrize("pack", [False, True])
def test_generation_from_nothing_learns_to_write_and_to_stop(corpus, tmp_path, pack):
    tokenizer = train_tokenizer(corpus, tmp_path / "tokenizer", compare=[])
    options = {"tokenizer": str(tokenizer.path), "max_length": 24, "max_steps": 60, "eval_every": 60, "pack": pack}
    checkpoint = taskzoo.train("generation", corpus, tmp_path / "out", **TINY, **options)
    assert checkpoint.after.value < 5 and checkpoint.before.value > 100
    (result,) = taskzoo.load(checkpoint).predict(["la kato"], temperature=0)
    assert "la kato" + result.text in SENTENCES and result.finish_reason == "stop"
