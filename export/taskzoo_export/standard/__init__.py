"""Graphs of standard ONNX operators for padded batches, shared by the portable and the GPU targets."""
