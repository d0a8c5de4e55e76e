"""Runs a checkpoint in PyTorch, behind the same pipelines as a bundle."""

from taskzoo import (
    Batch,
    BundleError,
    DeviceError,
    Engine,
    EngineRequest,
    Floats,
    Ints,
    Network,
    Rows,
    assemble,
    equal_length_batches,
    needs_extra,
)

with needs_extra("export", "Running a checkpoint"):
    import torch

    from taskzoo.forward import Forward
    from taskzoo.pretrained import set_up_torch

MAX_BATCH_TOKENS = 2048


def open_engine(request: EngineRequest) -> Engine:
    if not isinstance(request.network, Network):
        raise BundleError(f"{request.network} names the engine 'torch', which runs only checkpoints. Export it again.")
    set_up_torch(request.device, request.threads)
    if request.network.causal:
        from taskzoo_serving.torch_decoder import TorchDecoder

        return TorchDecoder(request.network, request.device)
    exact = TorchEngine(request.network, request.device)
    # Without a tokenizer there is no real text on which to check half precision.
    if request.device == "cpu" or request.encoder is None:
        return exact
    from taskzoo_serving.cuda_engine import CudaEngine

    return CudaEngine(request.network, request.encoder, exact)


def _check(device: str) -> str:
    set_up_torch(device, 1)
    try:
        (torch.ones(2, 2, device=device) @ torch.ones(2, 2, device=device)).cpu()
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        raise DeviceError(f"PyTorch cannot compute on {device} ({cause}). Install a build for this card.") from error
    return f"PyTorch {torch.__version__}" + ("" if device == "cpu" else f" on {torch.cuda.get_device_name()}")


open_engine.check = _check  # type: ignore[attr-defined]


class TorchEngine:
    """Eager fp32."""

    def __init__(self, network: Network, device: str) -> None:
        self._network, self._device = network, device
        self._forward = Forward(network).to(device)

    def run(self, rows: Rows) -> Floats:
        axis = self._network.axis
        return assemble(rows, axis, map(self._run, equal_length_batches(rows, axis, MAX_BATCH_TOKENS)))

    def _run(self, batch: Batch) -> tuple[Ints, Floats]:
        with torch.inference_mode():
            output = self._forward(*(torch.from_numpy(batch.feed[x]).to(self._device) for x in self._network.inputs))
        return batch.destination, output.cpu().numpy()
