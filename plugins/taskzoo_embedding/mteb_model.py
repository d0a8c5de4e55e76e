"""A taskzoo model as mteb's encoder."""

import hashlib
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from statistics import fmean
from typing import Any

from taskzoo import DataError, Floats, InputError, Scores, TaskzooError, calibration_texts, counting, needs_extra
from taskzoo_embedding.vectors import Embedder

with needs_extra("mteb", "Scoring with mteb"):
    import mteb
    from mteb.models.abs_encoder import AbsEncoder
    from mteb.models.model_meta import ModelMeta, ScoringFunction


class MtebModel(AbsEncoder):  # type: ignore[misc]
    def __init__(self, model: Any, name: str = "taskzoo/model", dimensions: int | None = None) -> None:
        self._embed = Embedder(model, dimensions)
        self.texts = 0
        with counting():
            vectors = self._embed(calibration_texts()[:8])
        # mteb reuses results by name and revision, so the revision must differ wherever the vectors do.
        revision = hashlib.sha256(vectors.tobytes() + repr((model.max_length, model.prompts())).encode()).hexdigest()
        self.mteb_model_meta = ModelMeta.create_empty(
            {
                "name": name,
                "revision": revision[:16],
                "embed_dim": vectors.shape[1],
                "max_tokens": model.max_length,
                "similarity_fn_name": ScoringFunction.COSINE,
            }
        )

    def encode(self, inputs: Any, *, prompt_type: Any = None, **_: Any) -> Floats:
        """All of the loader's batches at once, since the engine makes better ones."""
        texts = [text for batch in inputs for text in batch["text"]]
        self.texts += len(texts)
        return self._embed(texts, prompt_type and prompt_type.value)


def score_mteb(model: Any, names: Sequence[str], dimensions: int | None) -> Scores:
    """Each task's main score, on its test split where it has one, and their mean."""
    tasks = []
    for name in dict.fromkeys(names):
        try:
            task = mteb.get_task(name)
        except KeyError as error:
            raise InputError(f"mteb has no such task: {error.args[0]} `mteb available-tasks` lists them.") from None
        tasks.append(task.filter_eval_splits(["test"]) if "test" in task.eval_splits else task)
    encoder = MtebModel(model, dimensions=dimensions)
    metrics = {}
    for task in tasks:
        name = task.metadata.name
        try:
            with redirect_stdout(sys.stderr):
                result = mteb.evaluate(
                    encoder, task, cache=None, co2_tracker=False, public_only=False, show_progress_bar=False
                )
        except TaskzooError:
            raise
        except Exception as error:  # datasets has no common base for its network, naming and parsing errors
            raise DataError(
                f"mteb cannot run {name}: {error}\nIt needs a text task, and its data from the Hub."
            ) from error
        metrics[f"{name}_{task.metadata.main_score}"] = float(result.task_results[0].get_score())
    if len(metrics) > 1:
        metrics = {"mteb_mean": fmean(metrics.values()), **metrics}
    return Scores(next(iter(metrics)), metrics, encoder.texts)
