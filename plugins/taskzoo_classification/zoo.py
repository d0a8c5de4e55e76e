"""The tested classifiers and rerankers. The first is the default."""

from taskzoo import ZooModel

MODELS = [
    ZooModel(
        name="distilbert-sst2",
        hub_id="distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        parameters=67_000_000,
        languages=("en",),
        licence="Apache-2.0",
        good_for="Positive or negative sentiment",
    ),
    ZooModel(
        name="minilm-reranker",
        hub_id="cross-encoder/ms-marco-MiniLM-L6-v2",
        parameters=23_000_000,
        languages=("en",),
        licence="Apache-2.0",
        good_for="Reranking passages for a query",
    ),
    ZooModel(
        name="tinybert-reranker",
        hub_id="cross-encoder/ms-marco-TinyBERT-L2-v2",
        parameters=4_400_000,
        languages=("en",),
        licence="Apache-2.0",
        good_for="Reranking many passages on a small CPU",
    ),
    ZooModel(
        name="minilm-nli",
        hub_id="cross-encoder/nli-MiniLM2-L6-H768",
        parameters=82_000_000,
        languages=("en",),
        licence="Apache-2.0",
        good_for="Whether one text entails or contradicts another",
    ),
]
