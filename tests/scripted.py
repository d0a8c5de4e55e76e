"""Models whose logits a test dictates, so that it can state the right result exactly."""

import numpy as np

from taskzoo import Model, TextEncoder
from taskzoo.host import Host
from taskzoo.pretrained import tokenizer_json
from taskzoo.testing import tiny_tokenizer


class ScriptedEngine:
    def __init__(self, encoder, script):
        self._encoder, self._script = encoder, script
        self.rows = []
        """Every row run, as a list of tokens."""

    def run(self, rows):
        assert rows.lengths.max() <= self._encoder.max_length
        tokens = [
            [self._encoder.tokenizer.id_to_token(each) for each in ids.tolist()]
            for ids in np.split(rows.tokens["input_ids"], rows.starts[1:])
        ]
        self.rows += tokens
        output = np.array([self._script(row, at) for row in tokens for at in range(len(row))], np.float32)
        return output if rows.positions is None else output[rows.positions]


def scripted_model(task, script, family="bert", max_length=64, **settings):
    """`script(tokens, place)` gives the output at one place of a row."""
    encoder = TextEncoder(tokenizer_json(tiny_tokenizer(family)), max_length)
    return Model(Host().plugin(task), ScriptedEngine(encoder, script), encoder, settings)
