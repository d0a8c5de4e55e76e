"""Runs in the environment `optimum` of the benchmarks: python optimum_peer.py FOLDER. See test_optimum.py."""

import json
import sys
from pathlib import Path

import numpy as np
from optimum import onnxruntime as optimum
from sentence_transformers import SentenceTransformer
from transformers import AutoTokenizer

folder = Path(sys.argv[1])
request, answers = json.loads((folder / "request.json").read_text()), {}
for task, (kind, bundle, checkpoint) in request["models"].items():
    tokenizer, opener = AutoTokenizer.from_pretrained(bundle), getattr(optimum, f"ORTModelFor{kind}")
    tokenizer.padding_side = "left" if kind == "CausalLM" else "right"
    batch = tokenizer(request["texts"], padding=True, truncation=True, return_tensors="pt")
    model = opener.from_pretrained(bundle)
    if kind == "CausalLM":
        answers[task] = model.generate(**batch, max_new_tokens=8, do_sample=False)[:, -8:].numpy()
        continue
    answers[task] = np.stack(list(model(**batch).values()), -1)[
        batch["attention_mask"] > 0 if "Seq" not in kind else ...
    ]
    if checkpoint:
        opener.from_pretrained(checkpoint, export=True).save_pretrained(folder / task)
        tokenizer.save_pretrained(folder / task)
for name, bundle in request["sentences"].items():
    model = SentenceTransformer(bundle, backend="onnx", model_kwargs={"export": False})
    answers[name] = model.encode(request["texts"])
np.savez(folder / "answers.npz", **answers)
