"""A `Network` as one torch module, for targets and engines. Importing this imports torch."""

from torch import Tensor, nn, ones_like

from taskzoo.task import Network


class Forward(nn.Module):
    """Runs a batch from `equal_length_batches`, given in the order of `Network.inputs`."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.backbone = network.backbone
        self.head = network.head
        self._network = network
        self.eval()

    def forward(self, *tensors: Tensor) -> Tensor:
        return self.finish(self.hidden(*tensors), *tensors)

    def hidden(self, *tensors: Tensor) -> Tensor:
        """The backbone's output, (items, tokens, width)."""
        feed = dict(zip(self._network.inputs, tensors, strict=True))
        inputs = {name: feed[name] for name in ("input_ids", "token_type_ids") if name in feed}
        no_cache = {"use_cache": False} if getattr(self.backbone.config, "use_cache", False) else {}
        hidden: Tensor = self.backbone(**inputs, **no_cache)[0]
        return hidden

    def finish(self, hidden: Tensor, *tensors: Tensor) -> Tensor:
        """The head's output."""
        feed = dict(zip(self._network.inputs, tensors, strict=True))
        if self._network.axis == "item":
            output: Tensor = self.head(
                hidden, ones_like(feed["input_ids"]), **{x: feed[x] for x in self._network.extras}
            )
        elif self._network.axis == "token":
            output = self.head(hidden.flatten(0, 1))
        else:
            output = self.head(hidden.flatten(0, 1).index_select(0, feed["positions"]))
        return output
