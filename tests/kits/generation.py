import json

from tokenizers import processors

from kits import QUICKLY, TRIPS, write_jsonl
from taskzoo.testing import tiny_checkpoint, tiny_tokenizer
from taskzoo.testing.contract import Kit

TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}:{{ message.content }}{{ eos_token }}\n"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def tiny_decoder(folder, family="llama", max_length=96, generation=None, **config):
    """GPT-2 as it comes, with no start token, template or padding token of its own; the others as chat models."""
    plain = family == "gpt2"
    heads = {} if plain else {"num_key_value_heads": 2, "head_dim": 16}
    tokenizer = tiny_tokenizer("roberta", max_length)
    tiny_checkpoint(folder, family, "AutoModelForCausalLM", max_length, vocab_size=len(tokenizer), **heads | config)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="$A" if plain else "<s> $A", special_tokens=[("<s>", 0)]
    )
    tokenizer.bos_token, tokenizer.eos_token = "<s>", "</s>"
    tokenizer.chat_template = None if plain else TEMPLATE
    tokenizer.save_pretrained(folder)
    settings = {"bos_token_id": 0, "eos_token_id": 2, **(generation or {})}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return folder


def kit(folder):
    pairs = [{"prompt": f"{a} {verb} {b}. Where?", "completion": f" {b}"} for a, verb, b in TRIPS]
    data = write_jsonl(folder / "trips.jsonl", pairs)
    inputs = [pairs[0]["prompt"], pairs[2]["prompt"], "Zed", [{"role": "user", "content": "Ola saw"}], "rain " * 12]
    base = tiny_decoder(folder / "base", tie_word_embeddings=True)
    return Kit("generation", base, data, inputs, 2.0, QUICKLY, {"max_new_tokens": 8})
