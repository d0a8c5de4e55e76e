"""What the CTranslate2 contestants share: their conversion, and the two ways to use the threads."""

import sys
from concurrent.futures import ThreadPoolExecutor


def convert(config, folder):
    from ctranslate2.converters import TransformersConverter
    from transformers import AutoTokenizer

    TransformersConverter(config["model"]).convert(str(folder), quantization="int8", force=True)
    AutoTokenizer.from_pretrained(config["model"]).backend_tokenizer.save(str(folder / "tokenizer.json"))


class Loaded:
    """A `kind` of CTranslate2 model in int8, loaded again when its use of the threads changes."""

    def __init__(self, kind, config):
        # CTranslate2 imports these for its converters if it finds them. A deployment would not have them.
        sys.modules.update(torch=None, transformers=None)
        self._kind, self._config, self.workers = kind, config, None

    def use(self, parallel):
        """`parallel` is "intra" for all threads on one batch, or "inter" for one batch on each thread."""
        import ctranslate2

        folder, threads = self._config["folder"], self._config["threads"]
        if self.workers != (workers := threads if parallel == "inter" else 1):
            self.workers, self._pool = workers, ThreadPoolExecutor(workers)
            self.model = getattr(ctranslate2, self._kind)(
                folder, compute_type="int8", inter_threads=workers, intra_threads=threads // workers
            )

    def in_batches(self, run, rows, batch_size):
        """`run(batch)` on batches of like length. It gives a value for each row, and these come back in order."""
        order = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
        batches = [[rows[index] for index in order[at : at + batch_size]] for at in range(0, len(rows), batch_size)]
        values = (x for batch in (self._pool.map if len(batches) > 1 else map)(run, batches) for x in batch)
        return [value for _, value in sorted(zip(order, values, strict=True))]
