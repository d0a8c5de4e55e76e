"""llama.cpp in Q8_0, through llama-server on a loopback port. Its programs are in `programs`, or on PATH.

Its packages come without the converter, so this writes GGUF for the two architectures that the suite uses.
"""

import atexit
import http.client
import json
import os
import re
import socket
import subprocess
import time
from contextlib import closing, suppress
from pathlib import Path

from generation_common import CHUNK, CHUNKS, Generating, store_perplexity

SLOTS, CONTEXT = 8, 2048


def convert(config, folder):
    whole, small, text = folder / "f32.gguf", folder / "q8_0.gguf", folder / "text.txt"
    _write_gguf(Path(config["model"]), whole)
    subprocess.run([_program(config, "quantize"), whole, small, "Q8_0"], check=True, capture_output=True)
    whole.unlink()

    def measure():
        text.write_text(config["text"], "utf-8")
        command = [_program(config, "perplexity"), "-m", small, "-f", text, "-c", CHUNK, "--chunks", CHUNKS]
        done = subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True)
        return float(re.search(r"PPL = ([\d.]+)", done.stdout + done.stderr)[1])

    store_perplexity(config, folder, measure)


def _program(config, name):
    return os.path.join(config.get("programs", ""), f"llama-{name}")  # noqa: PTH118 (a bare name is found on PATH)


def _write_gguf(source, path):
    import gguf
    import ml_dtypes  # noqa: F401  (gives numpy bfloat16)
    from safetensors.numpy import load_file

    config, words = (json.loads((source / name).read_bytes()) for name in ("config.json", "tokenizer.json"))
    llama = config["model_type"] == "llama"
    writer = gguf.GGUFWriter(path, config["model_type"])
    layers, width, heads, context = (
        config[name]
        for name in (
            ("num_hidden_layers", "hidden_size", "num_attention_heads", "max_position_embeddings")
            if llama
            else ("n_layer", "n_embd", "n_head", "n_positions")
        )
    )
    writer.add_block_count(layers)
    writer.add_embedding_length(width)
    writer.add_head_count(heads)
    writer.add_context_length(context)
    writer.add_feed_forward_length(config.get("intermediate_size", 4 * width))
    if llama:
        writer.add_head_count_kv(config["num_key_value_heads"])
        writer.add_rope_freq_base(config["rope_theta"])
        writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    else:
        writer.add_layer_norm_eps(config["layer_norm_epsilon"])

    vocabulary, special = words["model"]["vocab"], {each["content"] for each in words["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm" if llama else "gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if x in special else gguf.TokenType.NORMAL for x in tokens])
    writer.add_token_merges([x if isinstance(x, str) else " ".join(x) for x in words["model"]["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA if llama else gguf.MODEL_ARCH.GPT2, layers)
    for name, tensor in load_file(source / "model.safetensors").items():
        name = name.removeprefix("transformer.")
        if name.endswith(".attn.bias"):  # GPT-2's stored mask
            continue
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp turns neighbours, not halves
            tensor = tensor.reshape(-1, 2, width // heads // 2, width).swapaxes(1, 2).reshape(tensor.shape)
        elif name.startswith("h.") and tensor.ndim == 2:
            tensor = tensor.T
        known = names.get_name(name if llama else f"transformer.{name}", (".weight", ".bias"))
        writer.add_tensor(known, tensor.astype("float32", order="C"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Runner(Generating):
    def __init__(self, config):
        super().__init__(config)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        flags = ["--port", self._port, "-t", config["threads"], "-np", SLOTS, "-c", CONTEXT, "--kv-unified"]
        flags += ["--host", "127.0.0.1", "--cache-ram", 0, "--log-disable", *config["flags"]]
        server = subprocess.Popen([_program(config, "server"), "-m", f"{config['folder']}/q8_0.gguf", *map(str, flags)])
        atexit.register(server.terminate)
        while server.poll() is None:
            with suppress(ConnectionError):
                if self._request("GET", "/health")[0] == 200:
                    return
            time.sleep(0.02)
        raise RuntimeError(f"llama-server ended with status {server.returncode}")

    def predict(self, inputs, max_new_tokens, min_new_tokens):
        body = {"prompt": [each.ids for each in self.tokenizer.encode_batch(inputs)], "n_predict": max_new_tokens}
        body |= {"ignore_eos": min_new_tokens >= max_new_tokens, "cache_prompt": False, "return_tokens": True}
        status, reply = self._request("POST", "/completion", json.dumps(body | {"samplers": ["top_k"], "top_k": 1}))
        if status != 200:
            raise RuntimeError(reply)
        replies = sorted(reply, key=lambda each: each["index"]) if isinstance(reply, list) else [reply]
        return [(each["content"], each["tokens"]) for each in replies]

    def _request(self, method, path, body=None):
        with closing(http.client.HTTPConnection("127.0.0.1", self._port)) as connection:
            connection.request(method, path, body)
            response = connection.getresponse()
            return response.status, json.load(response)
