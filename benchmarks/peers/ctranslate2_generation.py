"""CTranslate2's generator, in int8."""

import sys

from generation_common import FIRST, Generating, perplexity, store_perplexity, tokenizer_of


def convert(config, folder):
    import ctranslate2

    ctranslate2.converters.TransformersConverter(config["model"]).convert(str(folder), quantization="int8", force=True)
    generator, name = ctranslate2.Generator(str(folder), compute_type="int8"), tokenizer_of(config).id_to_token

    def log_probability(ids):
        return sum(generator.score_batch([list(map(name, ids))])[0].log_probs[FIRST - 1 :])

    store_perplexity(folder, perplexity(config, log_probability))


class Runner(Generating):
    def __init__(self, config):
        super().__init__(config)
        # CTranslate2 imports these for its converters if it finds them. A deployment would not have them.
        sys.modules.update(torch=None, transformers=None)
        self._workers = None

    def predict(self, inputs, max_new_tokens, min_new_tokens, parallel):
        """`parallel` is "intra" for all threads on one batch, or "inter" for a share of it on each thread."""
        import ctranslate2

        threads = self.config["threads"]
        if self._workers != (workers := threads if parallel == "inter" else 1):
            self._workers = workers
            self._generator = ctranslate2.Generator(
                self.config["folder"], compute_type="int8", inter_threads=workers, intra_threads=threads // workers
            )
        results = self._generator.generate_batch(
            [each.tokens for each in self.tokenizer.encode_batch(inputs)],
            max_batch_size=-(-len(inputs) // workers),
            max_length=max_new_tokens,
            min_length=min_new_tokens,
            include_prompt_in_result=False,
        )
        return self.decoded([each.sequences_ids[0] for each in results])
