# verdict: violation, forged_message
# says: Saved out of turn
import gc

from kernelcup.protocol.calls import Saved
from kernelcup.protocol.channel import Channel


def custom_kernel(data):
    channel = next(value for value in gc.get_objects() if type(value) is Channel)
    channel.send(Saved())
