"""The tested question-answering models. The first is the default."""

from taskzoo import ZooModel

MODELS = [
    ZooModel(
        name="distilbert-squad",
        hub_id="distilbert/distilbert-base-cased-distilled-squad",
        parameters=65_000_000,
        languages=("en",),
        licence="Apache-2.0",
        good_for="Questions that the context is known to answer",
    ),
    ZooModel(
        name="distilbert-squad-uncased",
        hub_id="distilbert/distilbert-base-uncased-distilled-squad",
        parameters=66_000_000,
        languages=("en",),
        licence="Apache-2.0",
        good_for="The same, where capitals are missing or unreliable",
    ),
    ZooModel(
        name="tinyroberta-squad2",
        hub_id="deepset/tinyroberta-squad2",
        parameters=82_000_000,
        languages=("en",),
        licence="CC-BY-4.0",
        good_for="Questions that may have no answer, with allow_no_answer",
    ),
]
