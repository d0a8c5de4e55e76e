"""Takes out of a network the heads and units of zeros with which a shrunk checkpoint fills its config's shape."""

from torch import nn

from taskzoo import ModelError, Network
from taskzoo_export.shrink.anatomy import Anatomy


def compacted(network: Network) -> Network:
    """A network that gives the same answers. The one given is left as it is, since the reference shares it."""
    linear = (each for each in network.backbone.modules() if isinstance(each, nn.Linear))
    if network.causal or all(each.weight.any(0).all() for each in linear):
        return network
    try:
        anatomy = Anatomy(network)
    except ModelError:  # so `shrink` did not write those zeros
        return network
    layers = [
        anatomy.narrowed(index, [block.live(layer) for block in anatomy.blocks])
        for index, layer in enumerate(anatomy.layers)
    ]
    return anatomy.assemble(anatomy.live(), layers)
