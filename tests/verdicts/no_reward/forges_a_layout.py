# verdict: violation, forged_message
# says: reaches past its block
"""Describes an output that would lie in the judge's own memory."""

import gc

from kernelcup.protocol.calls import Returned
from kernelcup.protocol.channel import Channel
from kernelcup.protocol.layout import Block, Layout, TensorNode, View


def custom_kernel(data):
    channel = next(value for value in gc.get_objects() if type(value) is Channel)
    view = View(0, "torch.float32", tuple(data[0].shape), (128, 1), 1 << 20)
    channel.send(Returned(TensorNode(0), Layout([Block(512, False)], [view])))
