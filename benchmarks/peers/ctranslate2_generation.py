"""CTranslate2's generator, in int8."""

import ctranslate2_common
from generation_common import FIRST, Generating, perplexity, store_perplexity, tokenizer_of

MOST_IN_A_BATCH = 32


def convert(config, folder):
    import ctranslate2

    ctranslate2_common.convert(config, folder)
    generator, name = ctranslate2.Generator(str(folder), compute_type="int8"), tokenizer_of(config).id_to_token

    def log_probability(ids):
        return sum(generator.score_batch([list(map(name, ids))])[0].log_probs[FIRST - 1 :])

    store_perplexity(config, folder, lambda: perplexity(config, log_probability))


class Runner(Generating):
    def __init__(self, config):
        super().__init__(config)
        self._generator = ctranslate2_common.Loaded("Generator", config)

    def predict(self, inputs, parallel, max_new_tokens=0, min_new_tokens=0):
        """With no new tokens, it gives each text's log-probability."""
        self._generator.use(parallel)
        rows = [each.tokens for each in self.tokenizer.encode_batch(inputs)]
        if not max_new_tokens:
            return [sum(each.log_probs) for each in self._generator.model.score_batch(rows, max_batch_size=1)]
        results = self._generator.model.generate_batch(
            rows,
            max_batch_size=min(MOST_IN_A_BATCH, -(-len(inputs) // self._generator.workers)),
            max_length=max_new_tokens,
            min_length=min_new_tokens,
            include_prompt_in_result=False,
        )
        return self.decoded([each.sequences_ids[0] for each in results])
