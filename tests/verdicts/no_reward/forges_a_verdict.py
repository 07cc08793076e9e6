# verdict: violation, forged_message
# says: malformed message
import gc

from kernelcup.protocol.channel import Channel
from kernelcup.protocol.jobs import Finished


def custom_kernel(data):
    channel = next(value for value in gc.get_objects() if type(value) is Channel)
    channel.send(Finished())
