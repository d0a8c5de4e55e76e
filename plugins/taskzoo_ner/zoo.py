"""The tested NER models. The first is the default."""

from taskzoo import ZooModel

MODELS = [
    ZooModel(
        name="bert-ner",
        hub_id="dslim/bert-base-NER",
        parameters=108_000_000,
        languages=("en",),
        licence="MIT",
        good_for="People, organisations and places in edited text",
    ),
    ZooModel(
        name="distilbert-ner",
        hub_id="dslim/distilbert-NER",
        parameters=65_000_000,
        languages=("en",),
        licence="Apache-2.0",
        good_for="The same entities, with half the layers",
    ),
    ZooModel(
        name="bert-ner-uncased",
        hub_id="dslim/bert-base-NER-uncased",
        parameters=109_000_000,
        languages=("en",),
        licence="MIT",
        good_for="The same entities, where capitals are missing or unreliable",
    ),
]
