"""What a model's files say, as the settings that a pipeline gets."""

from collections.abc import Mapping
from typing import Any

from taskzoo import Source
from taskzoo.adopting import Adoption, labels_in


def settings_of(config: Mapping[str, Any], first_token: bool) -> dict[str, Any]:
    """A scorer has no activation."""
    labels, problem = labels_in(config), config.get("problem_type")
    scorer = len(labels) == 1 or problem == "regression"
    return {
        "labels": labels,
        "activation": None if scorer else "sigmoid" if problem == "multi_label_classification" else "softmax",
        "first_token": first_token,
    }


def adopt(source: Source) -> Adoption:
    return Adoption("item", settings_of(source.config, first_token=False))
