"""What a model's files say, as the settings that a pipeline gets."""

from collections.abc import Mapping
from typing import Any

from taskzoo import Source
from taskzoo.adopting import Adoption, labels_in
from taskzoo_ner.tags import is_outside, mostly_prefixed

USUAL_LENGTH = 128
"""Most taggers learn from single sentences, and miss entities in longer windows."""


def settings_of(config: Mapping[str, Any]) -> dict[str, Any]:
    labels = labels_in(config)
    # Training writes `plain_tags`, because a set of parts of speech can have an O too.
    plain = config.get("plain_tags", not (mostly_prefixed(labels) or any(map(is_outside, labels))))
    return {"labels": labels, "plain": plain}


def adopt(source: Source) -> Adoption:
    return Adoption("token", settings_of(source.config), USUAL_LENGTH)
