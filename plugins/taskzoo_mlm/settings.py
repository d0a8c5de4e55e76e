"""What a model's files say, as the settings that a pipeline gets."""

from taskzoo import ModelError, Source
from taskzoo.adopting import Adoption


def adopt(source: Source) -> Adoption:
    named = {**source.mapping("special_tokens_map.json"), **source.mapping("tokenizer_config.json")}
    special = {each["content"]: each["id"] for each in source.json("tokenizer.json")["added_tokens"] if each["special"]}
    mask = named.get("mask_token") or next((each for each in ("[MASK]", "<mask>") if each in special), None)
    token = mask["content"] if isinstance(mask, dict) else mask
    if not isinstance(token, str):
        raise ModelError(f"The tokenizer of {source.name} has no mask token. Name it in tokenizer_config.json.")
    return Adoption("position", {"mask_token": token, "special_ids": sorted(special.values())})
