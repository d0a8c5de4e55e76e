"""NER, QA, fill-mask and classification. Data: ud-english-ewt/dev.conllu, squad/dev-v1.1.json and sst2/dev.tsv."""

from functools import partial

import numpy as np

from frame import Case, Peer, Target, Workload, agreement, sample, split
from taskzoo import Data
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

    def case(name, model, task, inputs, counts, ratios, alike, quality=None, **keywords):
        """`counts` are of the bulk inputs, those that settings are chosen on, and those sent alone."""
        bulk, tuning, alone = counts
        chosen = sample(inputs, bulk, scale)
        workloads = [
            Workload("bulk", split(chosen, 2), sample(inputs[::-1], tuning, scale), agreement=alike, quality=quality),
            Workload("one input", split(sample(chosen, alone, scale), 10), chosen[:4], per_call=1),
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
            *("ner", "dslim/bert-base-NER", "token-classification", sentences, (400, 48, 40), (3.5, 1.5)),
            agreement.entities,
            aggregation_strategy="first",
        ),
        case(
            *("qa", f"{distilbert}-cased-distilled-squad", "question-answering", [each.input for each in questions]),
            *((120, 12, 20), (2.2, 1.4), agreement.answers, partial(_f1, gold=answers)),
            max_answer_len=30,
        ),
        case("mlm", f"{distilbert}-uncased", "fill-mask", masked, (400, 48, 50), (5, 2.5), agreement.tokens),
        case(
            *("classification", f"{distilbert}-uncased-finetuned-sst-2-english", classify, reviews.inputs),
            *((600, 64, 50), (3.5, 1.5), agreement.labels, partial(_accuracy, gold=sentiments)),
            top_k=None,
        ),
        case(
            *("rerank", "cross-encoder/ms-marco-MiniLM-L6-v2", classify, pairs, (300, 24, 40), (3.5, 1.5)),
            agreement.scores,
            top_k=None,
            function_to_apply="none",
            truncation=True,
        ),
    ]


def _f1(inputs, results, gold):
    pairs = zip(inputs, results, strict=True)
    return {"F1": float(np.mean([max(word_f1(x, found[0]["text"]) for x in gold[str(item)]) for item, found in pairs]))}


def _accuracy(inputs, results, gold):
    pairs = zip(inputs, results, strict=True)
    return {"accuracy": float(np.mean([found[0]["label"] == gold[text] for text, found in pairs]))}
