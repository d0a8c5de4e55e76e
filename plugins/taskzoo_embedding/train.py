"""Fine-tuning on scored pairs with the cosine-similarity loss."""

import numpy as np
from datasets import Dataset
from sentence_transformers import SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import CosineSimilarityLoss

from taskzoo import TrainRequest
from taskzoo.pretrained import fit, loading, training_arguments
from taskzoo_embedding.checkpoint import open_checkpoint
from taskzoo_embedding.data import read_pairs


def train_on_pairs(request: TrainRequest) -> float:
    pairs = read_pairs(request.data)
    scores = np.asarray(pairs.scores, np.float32)
    # The loss pulls each cosine towards its score, so a scale such as 0 to 5 is mapped onto 0 to 1.
    if np.abs(scores).max() > 1:
        scores = (scores - scores.min()) / np.ptp(scores)
    model = open_checkpoint(request.base, request.max_length)
    model.model_card_data.generate_widget_examples = False
    arguments = training_arguments(request)
    if prompt := model.prompts.get(model.default_prompt_name):
        arguments["prompts"] = prompt
    loss = fit(
        SentenceTransformerTrainer(
            model,
            SentenceTransformerTrainingArguments(**arguments),
            Dataset.from_dict({"sentence1": pairs.firsts, "sentence2": pairs.seconds, "score": scores}),
            loss=CosineSimilarityLoss(model),
        )
    )
    with loading(request.base, saving=True):
        # The library's card would quote the training data.
        model.save(str(request.output), create_model_card=False)
    return loss
