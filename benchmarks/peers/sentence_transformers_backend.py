"""sentence-transformers on the `backend` torch, onnx or openvino; with `int8`, quantised by its own functions."""

import json
import platform
import tempfile
from pathlib import Path

import torch
from sentence_transformers import SentenceTransformer


def convert(config, folder):
    import sentence_transformers as library

    backend = config["backend"]
    model = SentenceTransformer(config["model"], device="cpu", backend=backend)
    model.save_pretrained(str(folder))
    if not config.get("int8"):
        return
    unquantised = [path for path in folder.rglob("*") if path.suffix in (".onnx", ".xml", ".bin")]
    if backend == "onnx":
        library.export_dynamic_quantized_onnx_model(model, config.get("recipe") or _instruction_set(), str(folder))
    else:
        from optimum.intel import OVQuantizationConfig

        with tempfile.TemporaryDirectory() as data:
            lines = (json.dumps({"text": text}) for text in config["calibration"])
            Path(data, "train.jsonl").write_text("\n".join(lines))
            library.export_static_quantized_openvino_model(
                model,
                OVQuantizationConfig(num_samples=len(config["calibration"])),
                str(folder),
                dataset_name=data,
                dataset_config_name="default",
                dataset_split="train",
                column_name="text",
            )
    for path in unquantised:
        path.unlink()


def _instruction_set():
    if platform.machine().lower() in ("arm64", "aarch64"):
        return "arm64"
    info = Path("/proc/cpuinfo")
    flags = info.read_text() if info.exists() else ""
    return "avx512_vnni" if "_vnni" in flags else "avx512" if "avx512f" in flags else "avx2"


class Runner:
    def __init__(self, config):
        backend, threads, keywords = config["backend"], config["threads"], {}
        folder = Path(config.get("folder", config["model"]))
        torch.set_num_threads(threads)
        if backend == "onnx":
            import onnxruntime

            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = threads
            keywords = {"session_options": options, "provider": "CPUExecutionProvider"}
        elif backend == "openvino":
            keywords = {"ov_config": {"INFERENCE_NUM_THREADS": str(threads), "ENABLE_HYPER_THREADING": "YES"}}
        if backend != "torch":
            (graph,) = folder.rglob("*.onnx" if backend == "onnx" else "*.xml")
            keywords["file_name"] = graph.relative_to(folder).as_posix()
        self._model = SentenceTransformer(
            str(folder), device="cpu", backend=backend, local_files_only=True, model_kwargs=keywords
        )

    def predict(self, inputs, batch_size, torch_threads=None):
        # Pooling runs in PyTorch, whose waiting threads can take cores from the other runtime.
        if torch_threads:
            torch.set_num_threads(torch_threads)
        return self._model.encode(inputs, batch_size=batch_size, show_progress_bar=False)

    def results(self, returned):
        return returned.tolist()
