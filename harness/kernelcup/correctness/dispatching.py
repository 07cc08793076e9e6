"""The base of the modes that watch or change a reference's operators."""

from torch.utils._python_dispatch import TorchDispatchMode


class Interception(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """To be skipped by dynamo, the mode would import it, which takes seconds."""
        return False
