"""An entry of the zoo, and the search of the Hugging Face Hub for models beyond it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from taskzoo.errors import ModelError, PluginError

_SHORT_NAME = re.compile(r"[a-z0-9][a-z0-9._-]*")
_HUB_ID = re.compile(r"[\w.-]+/[\w.-]+", re.ASCII)


@dataclass(frozen=True)
class ZooModel:
    """A tested model, as the `models` hook lists it."""

    name: str
    """The short name, which works wherever a model is taken."""
    hub_id: str
    parameters: int
    languages: tuple[str, ...]
    """ISO 639 codes."""
    licence: str
    good_for: str
    supplies: Mapping[str, Any] = field(default_factory=dict)
    """What the model's files lack, such as prompts. The task's hooks get it as `Source.supplied`."""

    def __post_init__(self) -> None:
        if not _SHORT_NAME.fullmatch(self.name):
            raise PluginError(f"'{self.name}' is no short name for a model. Use a-z, 0-9, '.', '_' and '-'.")
        if not _HUB_ID.fullmatch(self.hub_id):
            raise PluginError(f"The hub_id of the zoo's model '{self.name}' must be OWNER/NAME, not '{self.hub_id}'.")
        if isinstance(self.languages, str):
            raise PluginError(f"The languages of the zoo's model '{self.name}' must be a tuple, such as (\"en\",).")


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
