"""Runs `onnx-cuda` and `tensorrt` bundles, without PyTorch. All but the two libraries' calls also runs on the CPU."""
