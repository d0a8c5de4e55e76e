"""What a checkpoint says about generating, as the settings that a pipeline gets."""

import inspect
import logging
from typing import Any

from taskzoo import ModelError
from taskzoo.pretrained import Pretrained

log = logging.getLogger("taskzoo")

AUTO_CLASS = "AutoModelForCausalLM"

_DEFAULTS = (
    *("do_sample", "temperature", "top_k", "top_p", "repetition_penalty", "no_repeat_ngram_size"),
    *("max_new_tokens", "min_new_tokens", "stop_strings"),
)
_NOT_APPLIED = (
    *("num_beams", "min_p", "typical_p", "bad_words_ids", "suppress_tokens", "begin_suppress_tokens"),
    *("forced_bos_token_id", "forced_eos_token_id", "sequence_bias", "penalty_alpha"),
)


def settings_of(base: Pretrained) -> dict[str, Any]:
    tokenizer, config = base.tokenizer, base.model.generation_config
    stated = config.to_diff_dict()
    if ignored := [name for name in _NOT_APPLIED if stated.get(name) and (name != "num_beams" or stated[name] > 1)]:
        log.warning("The model's generation settings hold %s, which taskzoo does not apply.", ", ".join(ignored))
    defaults = {name: stated[name] for name in _DEFAULTS if stated.get(name) is not None}
    if stops := defaults.pop("stop_strings", None):
        defaults["stop"] = [stops] if isinstance(stops, str) else list(stops)
    # The tokenizer's end token comes first: it is the one that training adds.
    ends = [tokenizer.eos_token_id, *(x if isinstance(x := config.eos_token_id, list) else [x])]
    template = tokenizer.chat_template
    return {
        "defaults": defaults,
        "end_ids": [each for each in dict.fromkeys(ends) if each is not None],
        "start_id": tokenizer.bos_token_id if config.bos_token_id is None else config.bos_token_id,
        "chat_template": template.get("default") if isinstance(template, dict) else template,
        "special_tokens": {name: text for name, text in tokenizer.special_tokens_map.items() if isinstance(text, str)},
    }


def check_cacheable(name: str, model: Any) -> None:
    kinds = set(getattr(model.config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if kinds or "position_ids" not in inspect.signature(model.base_model.forward).parameters:
        raise ModelError(
            f"{name} ({type(model).__name__}) is not a plain attention decoder with position ids, which taskzoo "
            "needs. Use a model of the GPT-2, Llama or Qwen kind."
        )
