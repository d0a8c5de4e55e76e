"""The tested language models. The first is the default."""

from taskzoo import ZooModel

MODELS = [
    ZooModel(
        name="smollm2",
        hub_id="HuggingFaceTB/SmolLM2-135M-Instruct",
        parameters=135_000_000,
        languages=("en",),
        licence="Apache-2.0",
        good_for="Short chat and rewriting on a small CPU",
    ),
    ZooModel(
        name="gpt2",
        hub_id="openai-community/gpt2",
        parameters=124_000_000,
        languages=("en",),
        licence="MIT",
        good_for="Continuing plain text; perplexity",
    ),
    ZooModel(
        name="distilgpt2",
        hub_id="distilbert/distilgpt2",
        parameters=82_000_000,
        languages=("en",),
        licence="Apache-2.0",
        good_for="The same with half the layers; a quick base for training",
    ),
]
