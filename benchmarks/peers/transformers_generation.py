"""transformers' `generate`, in fp32."""

from functools import cache

import torch
import transformers
from generation_common import FIRST, Generating, perplexity


class Runner(Generating):
    def __init__(self, config):
        super().__init__(config)
        torch.set_num_threads(config["threads"])
        self._model = transformers.AutoModelForCausalLM.from_pretrained(config["model"], dtype=torch.float32)
        self.perplexity = cache(lambda: perplexity(config, self._log_probability))

    def predict(self, inputs, **lengths):
        ids = torch.tensor([each.ids for each in self.tokenizer.encode_batch(inputs)])
        output = self._model.generate(
            ids, attention_mask=torch.ones_like(ids), do_sample=False, pad_token_id=0, **lengths
        )
        return self.decoded(output[:, ids.shape[1] :].tolist())

    @torch.inference_mode()
    def _log_probability(self, ids):
        logits = self._model(torch.tensor([ids[:-1]]), logits_to_keep=len(ids) - FIRST).logits[0]
        return -torch.nn.functional.cross_entropy(logits, torch.tensor(ids[FIRST:]), reduction="sum").item()
