"""What decides the speed on a GPU, counted on the CPU: operations launched, and values that the host waits for."""

from torch import Tensor
from torch.overrides import TorchFunctionMode

_READS = {"item", "tolist", "numpy", "nonzero", "equal", "unique", "__bool__", "__int__", "__float__", "__index__"}


class Counting(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.operations = self.reads = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = function.__name__
        is_masked = name == "__getitem__" and isinstance(args[1], Tensor) and args[1].dtype.itemsize == 1
        self.operations += name != "__get__"
        self.reads += name in _READS or is_masked
        return function(*args, **(kwargs or {}))


def counted(job):
    with Counting() as counts:
        job()
    return counts
