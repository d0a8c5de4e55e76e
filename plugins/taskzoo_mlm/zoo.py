"""The tested masked language models. The first is the default."""

from taskzoo import ZooModel

MODELS = [
    ZooModel(
        name="distilbert",
        hub_id="distilbert/distilbert-base-uncased",
        parameters=67_000_000,
        languages=("en",),
        licence="Apache-2.0",
        good_for="Fast fill-mask in lower case; a base for training",
    ),
    ZooModel(
        name="roberta",
        hub_id="FacebookAI/roberta-base",
        parameters=125_000_000,
        languages=("en",),
        licence="MIT",
        good_for="Fill-mask that keeps case; a stronger base",
    ),
    ZooModel(
        name="modernbert",
        hub_id="answerdotai/ModernBERT-base",
        parameters=150_000_000,
        languages=("en",),
        licence="Apache-2.0",
        good_for="Code, and text of up to 8,192 tokens",
    ),
]
