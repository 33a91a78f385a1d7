"""It has no dropout, since random ops in a loop don't resume exactly."""

import opennmt


def model():
    sizes = {"num_layers": 1, "num_units": 8, "dropout": 0}
    return opennmt.models.SequenceToSequence(
        opennmt.inputters.WordEmbedder("vocabulary", 8),
        opennmt.inputters.WordEmbedder("vocabulary", 8),
        opennmt.encoders.UnidirectionalRNNEncoder(**sizes),
        opennmt.decoders.AttentionalRNNDecoder(**sizes, bridge=opennmt.layers.CopyBridge()),
    )
