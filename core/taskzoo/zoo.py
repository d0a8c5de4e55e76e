"""An entry of the zoo."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from taskzoo.errors import PluginError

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
