"""How alike two contestants' results are, for each task. Results are plain dicts and lists."""

import numpy as np

from taskzoo.metrics import precision_recall_f1, spearman
from taskzoo_embedding.predict import unit
from taskzoo_qa.matching import word_f1


def vectors(results, baseline):
    cosines = (unit(np.array(results)) * unit(np.array(baseline))).sum(1)
    return {"mean cosine": float(cosines.mean()), "worst cosine": float(cosines.min())}


def entities(results, baseline):
    a, b = (
        {(index, x["label"], x["start"], x["end"]) for index, found in enumerate(side) for x in found}
        for side in (results, baseline)
    )
    return {"entity F1": precision_recall_f1(len(a & b), len(a), len(b))[2]}


def answers(results, baseline):
    return {"answer F1": _mean(lambda a, b: word_f1(a[0]["text"], b[0]["text"]), results, baseline)}


def tokens(results, baseline):
    return {"same top token": _mean(lambda a, b: a[0][0]["token"] == b[0][0]["token"], results, baseline)}


def labels(results, baseline):
    return {"same label": _mean(lambda a, b: a[0]["label"] == b[0]["label"], results, baseline)}


def scores(results, baseline):
    a, b = (np.array([each[0]["score"] for each in side]) for side in (results, baseline))
    return {"Spearman of scores": spearman(a, b), "RMS error": float(np.sqrt(np.mean((a - b) ** 2)))}


def texts(results, baseline):
    return {"same first 4": _mean(lambda a, b: a["token_ids"][:4] == b["token_ids"][:4], results, baseline)}


def _mean(measure, results, baseline):
    return float(np.mean([measure(a, b) for a, b in zip(results, baseline, strict=True)]))
