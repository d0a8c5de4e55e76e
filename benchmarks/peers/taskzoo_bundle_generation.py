"""A generation bundle, with its perplexity measured as its peers' is."""

from functools import cache

from generation_common import CHUNK, FIRST, perplexity

from taskzoo.bench import bundle_runner
from taskzoo_generation.jobs import Scoring
from taskzoo_generation.prompts import Target


class Runner(bundle_runner.Runner):
    def __init__(self, config):
        super().__init__(config)
        self._perplexity = cache(lambda: perplexity({**config, "model": config["bundle"]}, self._log_probability))

    def results(self, returned):
        return [{"token_ids": list(each.token_ids), "perplexity": self._perplexity()} for each in returned]

    def _log_probability(self, ids):
        job = Scoring(Target(ids, [place >= FIRST for place in range(CHUNK)]))
        self._model.pipeline.scheduler.run([job])
        return job.log_probability
