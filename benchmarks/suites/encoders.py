"""NER, QA, fill-mask and classification. Data: ud-english-ewt/dev.conllu, squad/dev-v1.1.json and sst2/dev.tsv."""

from functools import partial

import numpy as np

from frame import Case, Peer, Target, Workload, sample, split
from taskzoo import Data
from taskzoo.metrics import precision_recall_f1, spearman
from taskzoo_classification.data import read_examples as read_labelled
from taskzoo_mlm.masks import MASK, with_masks
from taskzoo_qa.data import read_examples
from taskzoo_qa.matching import word_f1

BATCH_SIZES = {"batch_size": (1, 2, 4, 8, 16, 32, 64)}


def cases(data, scale):
    lines = (line for _, line in Data.of(data / "ud-english-ewt/dev.conllu").lines())
    sentences = list(dict.fromkeys(line.removeprefix("# text = ") for line in lines if line.startswith("# text = ")))
    masked = [text for text in map(with_masks, sentences) if text.count(MASK) == 1]
    questions = read_examples(Data.of(data / "squad/dev-v1.1.json"))
    answers = {str(each.input): [text for _, text in each.answers] for each in questions}
    pairs = [
        [each.input["question"], questions[index - 40 * (index % 2)].input["context"]]  # half are relevant
        for index, each in enumerate(questions)
    ]
    reviews = read_labelled(Data.of(data / "sst2/dev.tsv"))
    sentiments = dict(zip(reviews.inputs, (("NEGATIVE", "POSITIVE")[int(x)] for x in reviews.labels), strict=True))

    def case(name, model, task, inputs, counts, quality, ratios, **keywords):
        """`counts` are of the bulk inputs, those that settings are chosen on, and those sent alone."""
        bulk, tuning, alone = counts
        chosen = sample(inputs, bulk, scale)
        workloads = [
            Workload("bulk", split(chosen, 2), sample(inputs[::-1], tuning, scale), quality=quality),
            Workload("one input", split(sample(chosen, alone, scale), 10), chosen[:4], alone=True),
        ]
        config = {"task": task, "keywords": keywords}
        pipeline = Peer("pipeline", "task_pipeline", "optimum", config, BATCH_SIZES)
        # The recipe meant for AVX-512 has signed weights, which are faster on AVX2 as well. Without VNNI their sums
        # saturate and the answers are nonsense, unless the weights have 7 bits.
        recipes = {
            "optimum-int8": {"recipe": "avx2"},
            "optimum-int8-signed": {"recipe": "avx512", "recipe_options": {"reduce_range": True}},
        }
        optimum = [
            Peer(peer, "task_pipeline", "optimum", config | recipe, BATCH_SIZES, converts=True)
            for peer, recipe in recipes.items()
        ]
        settings = {**BATCH_SIZES, "parallel": ("inter", "intra")}
        config = {"task": task, "max_length": 384 if task == "question-answering" else 512}
        ctranslate2 = Peer("ctranslate2-int8", "ctranslate2_heads", "ctranslate2", config, settings, converts=True)
        peers = [pipeline, *optimum, ctranslate2]
        targets = [
            Target("bulk", [pipeline.name], ratios[0]),
            Target("bulk", [each.name for each in optimum], ratios[1], "Optimum int8"),
            Target("bulk", [ctranslate2.name], 1),
            Target("one input", [each.name for each in peers], 1, "every peer"),
        ]
        return Case(name, model, workloads, peers, targets)

    distilbert, classify = "distilbert/distilbert-base", "text-classification"
    return [
        case(
            *("ner", "dslim/bert-base-NER", "token-classification", sentences, (400, 48, 40), _entities, (3.5, 1.5)),
            aggregation_strategy="first",
        ),
        case(
            *("qa", f"{distilbert}-cased-distilled-squad", "question-answering", [each.input for each in questions]),
            *((120, 12, 20), partial(_answers, gold=answers), (2.2, 1.4)),
            max_answer_len=30,
        ),
        case("mlm", f"{distilbert}-uncased", "fill-mask", masked, (400, 48, 50), _tokens, (5, 2.5)),
        case(
            *("classification", f"{distilbert}-uncased-finetuned-sst-2-english", classify, reviews.inputs),
            *((600, 64, 50), partial(_labels, gold=sentiments), (3.5, 1.5)),
            top_k=None,
        ),
        case(
            *("rerank", "cross-encoder/ms-marco-MiniLM-L6-v2", classify, pairs, (300, 24, 40), _scores, (3.5, 1.5)),
            top_k=None,
            function_to_apply="none",
            truncation=True,
        ),
    ]


def _entities(inputs, results, baseline):
    if baseline is None:
        return {}
    a, b = (
        {(index, x["label"], x["start"], x["end"]) for index, entities in enumerate(side) for x in entities}
        for side in (results, baseline)
    )
    return {"entity F1 to fp32": precision_recall_f1(len(a & b), len(a), len(b))[2]}


def _answers(inputs, results, baseline, gold):
    texts = [answers[0]["text"] for answers in results]
    best = [max(word_f1(each, text) for each in gold[str(item)]) for item, text in zip(inputs, texts, strict=True)]
    scores = {"F1": float(np.mean(best))}
    if baseline is not None:
        scores["F1 to fp32"] = float(np.mean([word_f1(a[0]["text"], b) for a, b in zip(baseline, texts, strict=True)]))
    return scores


def _tokens(inputs, results, baseline):
    if baseline is None:
        return {}
    same = [a[0][0]["token"] == b[0][0]["token"] for a, b in zip(results, baseline, strict=True)]
    return {"same top token": float(np.mean(same))}


def _labels(inputs, results, baseline, gold):
    labels = np.array([each[0]["label"] for each in results])
    scores = {"accuracy": float(np.mean(labels == [gold[text] for text in inputs]))}
    if baseline is not None:
        scores["same label"] = float(np.mean(labels == [each[0]["label"] for each in baseline]))
    return scores


def _scores(inputs, results, baseline):
    if baseline is None:
        return {}
    a, b = (np.array([each[0]["score"] for each in side]) for side in (results, baseline))
    return {"Spearman to fp32": spearman(a, b), "RMS error": float(np.sqrt(np.mean((a - b) ** 2)))}
