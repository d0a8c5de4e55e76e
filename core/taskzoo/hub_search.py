"""The search of the Hugging Face Hub for models beyond the zoo."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from taskzoo.errors import ModelError


@dataclass(frozen=True)
class HubModel:
    """What the Hub says of a model. Nothing here was tested."""

    hub_id: str
    hub_tag: str | None
    downloads: int
    parameters: int | None
    languages: tuple[str, ...]
    licence: str | None
    remote_code: bool
    """Whether it comes with code of its own."""


def search_hub(word: str, hub_tags: Sequence[str], limit: int) -> list[HubModel]:
    """The most downloaded transformers models with `word` in their id, and any of the pipeline tags if given."""
    from huggingface_hub import HfApi

    api = HfApi()
    tags: Sequence[str | None] = hub_tags or (None,)
    try:
        found = {
            info.id: _described(info)
            for tag in tags
            for info in api.list_models(
                search=word,
                filter="transformers",
                pipeline_tag=tag,
                sort="downloads",
                limit=limit,
                expand=["downloads", "pipeline_tag", "safetensors", "tags"],
            )
        }
    except Exception as error:  # the Hub's client raises its HTTP library's errors as they are
        cause = str(error).strip().partition("\n")[0]
        raise ModelError(
            f"The search of {api.endpoint} failed ({cause}). Check the network, HF_ENDPOINT and HF_HUB_OFFLINE. "
            "Without --search, the zoo is listed offline."
        ) from error
    return sorted(found.values(), key=lambda each: -each.downloads)[:limit]


def _described(info: Any) -> HubModel:
    tags: list[str] = info.tags or []
    return HubModel(
        hub_id=info.id,
        hub_tag=info.pipeline_tag,
        downloads=info.downloads or 0,
        parameters=info.safetensors.total if info.safetensors else None,
        # The Hub mixes language codes with its other tags, of which "tf" is TensorFlow.
        languages=tuple(tag for tag in tags if re.fullmatch("[a-z]{2}", tag) and tag != "tf"),
        licence=next((tag.removeprefix("license:") for tag in tags if tag.startswith("license:")), None),
        remote_code="custom_code" in tags,
    )
