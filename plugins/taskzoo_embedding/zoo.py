"""The tested embedding models. The first is the default."""

from taskzoo import ZooModel

# E5 models were trained with these prompts. Only their model cards say so, and advise "query" for symmetric tasks.
E5 = {"prompts": {"query": "query: ", "passage": "passage: ", "document": "passage: "}, "default_prompt": "query"}

_MULTILINGUAL = (
    "ar bg ca cs da de el en es et fa fi fr gl gu he hi hr hu hy id it ja ka ko ku lt lv mk mn mr ms my nb nl pl pt ro "
    "ru sk sl sq sr sv th tr uk ur vi zh"
)

MODELS = [
    ZooModel(
        name="minilm",
        hub_id="sentence-transformers/all-MiniLM-L6-v2",
        parameters=23_000_000,
        languages=("en",),
        licence="Apache-2.0",
        good_for="Fast, general similarity, clustering and search",
    ),
    ZooModel(
        name="e5-small",
        hub_id="intfloat/e5-small-v2",
        parameters=33_000_000,
        languages=("en",),
        licence="MIT",
        good_for="Search in passages of up to 512 tokens; has query and passage prompts",
        supplies=E5,
    ),
    ZooModel(
        name="minilm-multilingual",
        hub_id="sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        parameters=118_000_000,
        languages=tuple(_MULTILINGUAL.split()),
        licence="Apache-2.0",
        good_for="Similarity of short texts, within and across languages",
    ),
]
