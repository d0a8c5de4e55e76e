"""The files beside a portable graph by which transformers, Optimum and sentence-transformers open its folder."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save

from taskzoo import Source
from taskzoo.pretrained import loading


def write_optimum_files(source: Source, max_length: int, folder: Path) -> None:
    modules = source.modules
    backbone = Path(modules[0]["path"] if modules else "")
    config = source.mapping(str(backbone / "config.json"))
    # The first may be a path on this machine, and the second names code that the graph has replaced.
    _write(folder / "config.json", {x: y for x, y in config.items() if x not in ("_name_or_path", "auto_map")})
    _write(folder / "tokenizer_config.json", _tokenizer_config(source, backbone, max_length))
    if not modules:
        return
    listed = []
    for number, module in enumerate(modules):
        # Every version of the library knows a class by this name. The path is made anew, so it cannot lead outside.
        kind = module["type"].rpartition(".")[2]
        path = f"{number}_{kind}" if number else ""
        listed.append({**module, "path": path, "type": f"sentence_transformers.models.{kind}"})
        if number:
            _copy_module(source, Path(module["path"]), folder / path)
    _write(folder / "modules.json", listed)
    own = source.mapping(str(backbone / "sentence_bert_config.json"))
    _write(folder / "sentence_bert_config.json", {**own, "max_seq_length": max_length})
    if stated := source.mapping("config_sentence_transformers.json"):
        _write(folder / "config_sentence_transformers.json", stated)


def _tokenizer_config(source: Source, backbone: Path, max_length: int) -> dict[str, Any]:
    """Written anew, since transformers 4, which Optimum needs, cannot read what version 5 saves."""
    with loading(source):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            source.folder / backbone, trust_remote_code=source.trust_remote_code
        )
    split = json.loads(tokenizer.backend_tokenizer.to_str())["pre_tokenizer"] or {}
    return {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": max_length,
        "model_input_names": list(tokenizer.model_input_names),
        "padding_side": tokenizer.padding_side,
        **({"add_prefix_space": split["add_prefix_space"]} if "add_prefix_space" in split else {}),
        **({"chat_template": tokenizer.chat_template} if isinstance(tokenizer.chat_template, str) else {}),
        **{name: text for name, text in tokenizer.special_tokens_map.items() if isinstance(text, str)},
    }


def _copy_module(source: Source, module: Path, destination: Path) -> None:
    """Its files are read and written anew, so that nothing pickled, and no other file behind a link, gets in."""
    if config := source.mapping(str(module / "config.json")):
        _write(destination / "config.json", config)
    safe, pickled = (source.folder / module / name for name in ("model.safetensors", "pytorch_model.bin"))
    if safe.is_file() or pickled.is_file():
        with loading(source):
            weights = load_file(safe) if safe.is_file() else torch.load(pickled, "cpu", weights_only=True)
        destination.mkdir(exist_ok=True)
        (destination / safe.name).write_bytes(save(weights))


def _write(path: Path, content: Any) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content, indent=1), "utf-8")
