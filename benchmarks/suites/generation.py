"""SmolLM2-135M and GPT-2, greedy. Data: wikitext2/test.txt, squad/dev-v1.1.json and scifact/corpus.jsonl.

llama.cpp's programs must be on PATH. conda-forge builds them without AVX2, so LLAMA_CPP_NATIVE may name the folder
of a build for this CPU, which runs as one more peer. Perplexity is of about 1,000 tokens of WikiText-2.
"""

import json
import os
from dataclasses import replace
from itertools import chain

from tokenizers import Tokenizer

from frame import Case, Peer, Target, Workload, agreement, sample, split
from taskzoo import TEXT, Data
from taskzoo.source import find_source

MODELS = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "gpt2": "openai-community/gpt2"}
NEW_TOKENS = 64


def cases(data, scale):
    wiki = [line.strip() for line in (data / "wikitext2/test.txt").read_text("utf-8").splitlines() if len(line) > 600]
    articles = json.loads((data / "squad/dev-v1.1.json").read_bytes())["data"]
    passages = [paragraph["context"] for article in articles for paragraph in article["paragraphs"]]
    abstracts = [record.values["text"] for record in Data.of(data / "scifact/corpus.jsonl").records(TEXT)]
    kinds = (sample([text for text in kind if len(text) > 600], 400) for kind in (wiki, passages, abstracts))
    texts = list(chain.from_iterable(zip(*kinds, strict=True)))
    return [_case(name, model, iter(texts), "\n".join(wiki[:20]), scale) for name, model in MODELS.items()]


def _case(name, model, texts, scored_text, scale):
    tokenizer = Tokenizer.from_file(str(find_source(model).folder / "tokenizer.json"))

    def prompts(count, length):
        """No two are alike, so no contestant gains from a cached prefix."""
        found = []
        while len(found) < count:
            ids = tokenizer.encode("\n\n".join(next(texts) for _ in range(1 + length // 100))).ids
            if len(tokenizer.encode(text := tokenizer.decode(ids[:length])).ids) == length:
                found.append(text)
        return found

    def rounds(count, size, length):
        count = max(1, round(count * scale))
        return split(prompts(count * size, length), count)

    whole = {"options": _lengths(NEW_TOKENS), "count": lambda result: len(result["token_ids"])}
    whole |= {"quality": _perplexity, "agreement": agreement.texts}
    workloads = [
        Workload("one sequence", rounds(6, 1, 64), prompts(1, 64), **whole),
        Workload("eight at once", rounds(2, 8, 64), prompts(8, 64), **whole),
        Workload("first token of 64", rounds(5, 2, 64), prompts(1, 64), per_call=1, options=_lengths(1)),
        Workload("first token of 1000", rounds(3, 1, 1000), prompts(1, 256), per_call=1, options=_lengths(1)),
    ]

    shared = {"text": scored_text}
    parallel = {"parallel": ("intra", "inter")}
    peers = [
        Peer("ctranslate2-int8", "ctranslate2_generation", "ctranslate2", shared, parallel, converts=True),
        Peer("llama.cpp-q8_0", "llama_cpp_generation", "gguf", {**shared, "flags": []}, converts=True),
    ]
    if name != "gpt2":  # its builder does not know GPT-2
        config = {**shared, "precision": "int8", "options": ["block_size=64"]}
        peers.append(Peer("genai-int8", "genai_generation", "genai", config, converts=True))
    best = {"peers": [peer.name for peer in peers], "label": "the fastest packaged 8-bit peer"}
    targets = [
        Target("one sequence", ratio=2, **best),
        Target("one sequence", ["transformers"], 5),
        Target("eight at once", ratio=2, **best),
        Target("first token of 64", ratio=1, **best),
        Target("first token of 1000", ratio=1, **best),
    ]
    if programs := os.environ.get("LLAMA_CPP_NATIVE"):
        config = {**shared, "flags": [], "programs": programs}
        peers.append(Peer("llama.cpp-q8_0-native", "llama_cpp_generation", "gguf", config, converts=True))
        targets += [replace(x, peers=[peers[-1].name], label="") for x in targets if x.peers == best["peers"]]
    stock = Peer("transformers", "transformers_generation", None, shared)
    return Case(
        name,
        model,
        workloads,
        [stock, *peers],
        targets,
        bundle_script="taskzoo_bundle_generation",
        bundle_config=shared,
    )


def _lengths(count):
    return {"max_new_tokens": count, "min_new_tokens": count}


def _perplexity(inputs, results):
    return {"perplexity": results[0]["perplexity"]}
