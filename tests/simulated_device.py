"""A second device that is only simulated: the CPU computes, and a tag on each storage says where it is meant to be.

It catches mixed devices, NumPy views, CPU generators, float64 on Apple's GPUs, and operations that have no
deterministic CUDA kernel. It moves batches as DDP does. It knows nothing of other kernels or of races.
"""

import re
from contextlib import contextmanager

import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map_only

CROSSING = ("copy_", "_has_compatible_shallow_copy_type")  # may take tensors of both devices
INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")  # may take indices from the CPU
WITH_HIDDEN_TEMPORARIES = (torch.nn.functional.one_hot, torch.nn.functional.embedding_bag)
# From the documentation of torch.use_deterministic_algorithms.
NONDETERMINISTIC = re.compile(
    r"(avg_pool3d|_adaptive_avg_pool[23]d|adaptive_max_pool2d|fractional_max_pool[23]d|_?upsample_\w*(linear|cubic)\w*"
    r"|reflection_pad[123]d|_ctc_loss|grid_sampler_[23]d)_backward|max_unpool[23]d|put_?|histc"
)


def is_nondeterministic(operation, args):
    name = operation.overloadpacket.__name__
    by_arguments = {
        "nll_loss2d_forward": lambda: args[3] != 0,  # unless its reduction is none
        "bincount": lambda: len(args) > 1 and args[1] is not None,
        "median": lambda: len(args) > 1,
        "scatter_reduce": lambda: args[4] == "prod",
    }
    return NONDETERMINISTIC.fullmatch(name) or by_arguments.get(name.rstrip("_"), bool)()


def topk_from_the_end(scores, count, dim=-1, *order):
    """Each device has its own way with ties."""
    values, places = scores.flip(dim).topk(count, dim, *order)
    return values, scores.shape[dim] - 1 - places


def is_away(tensor):
    return getattr(tensor.untyped_storage(), "away", False)


def tensors_in(*parts):
    return [each for each in tree_flatten(parts)[0] if isinstance(each, Tensor)]


class Rules(TorchDispatchMode):
    """What a real device refuses. The results of its operations stay on it."""

    def __init__(self, device):
        super().__init__()
        self.device, self.watching, self.operations = device, True, set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name, kwargs = operation.overloadpacket.__name__, kwargs or {}
        result, operands = operation(*args, **kwargs), tensors_in(args, kwargs)
        if self.watching and name not in CROSSING and any(map(is_away, operands)):
            must_agree = tensors_in(args[0], args[2:]) if name in INDEXING else operands
            if any(each.ndim and not is_away(each) for each in must_agree):
                raise RuntimeError(f"{operation} got tensors of two devices")
            if self.device.type == "cuda" and is_nondeterministic(operation, args):
                raise RuntimeError(f"{operation} has no deterministic kernel")
            if name == "topk":
                result = topk_from_the_end(*args)
            self.operations.add(name)
            if kwargs.get("generator"):
                raise RuntimeError(f"{operation} got a CPU generator")
            for each in tensors_in(result):
                self.place(each, True)
        return result

    def place(self, tensor, away):
        if away and self.device.type == "mps" and tensor.dtype == torch.float64:
            raise TypeError("Apple's GPUs lack float64")
        tensor.untyped_storage().away = away
        return tensor

    def carry(self, tensor, away, dtype=None):
        if is_away(tensor) == away:
            return tensor.to(dtype or tensor.dtype)
        self.watching = False
        copy = tensor.to(dtype or tensor.dtype, copy=True)
        self.watching = True
        return self.place(copy, away)


class Transfers(TorchFunctionMode):
    """The calls that name a device."""

    def __init__(self, rules):
        super().__init__()
        self.rules, self.device = rules, rules.device

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is Tensor.to:
            return self.to(*args, **kwargs)
        if function is Tensor.cpu:
            return self.rules.carry(args[0], False)
        if args and isinstance(args[0], Tensor) and args[0].layout == torch.strided and is_away(args[0]):
            if function == Tensor.device.__get__:
                return self.device
            if function in (Tensor.numpy, Tensor.__array__):
                raise TypeError("NumPy cannot view a tensor on another device")
            if function in WITH_HIDDEN_TEMPORARIES and all(map(is_away, tensors_in(args))):
                at_home = [self.rules.carry(each, False) if isinstance(each, Tensor) else each for each in args]
                return self.rules.carry(function(*at_home, **kwargs), True)
        if function is not torch._C._nn._parse_to and self.means_away(kwargs.get("device")):
            return self.rules.carry(function(*args, **kwargs | {"device": "cpu"}), True)
        return function(*args, **kwargs)

    def means_away(self, device):
        return device is not None and torch.device(device).type == self.device.type

    def to(self, tensor, *args, copy=False, **kwargs):
        device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
        if args and isinstance(args[0], Tensor):
            away = is_away(args[0])
        else:
            away = self.means_away(device) if device else is_away(tensor)
        moved = self.rules.carry(tensor, away, dtype)
        return moved.to(memory_format=layout or torch.preserve_format, copy=copy)


class Unchecked(CPUAccelerator):
    def setup_device(self, device):
        pass


class Strategy(SingleDeviceStrategy):
    def __init__(self, kind: str = "cuda"):
        super().__init__(torch.device(kind, 0), Unchecked())

    def moved(self, arguments):
        """DDP moves every tensor of a step's arguments, whatever the module's own hook has done."""
        return tree_map_only(Tensor, lambda tensor: tensor.to(self.root_device), arguments)

    def training_step(self, *arguments):
        return super().training_step(*self.moved(arguments))

    def validation_step(self, *arguments):
        return super().validation_step(*self.moved(arguments))


@contextmanager
def simulated(kind):
    with Rules(torch.device(kind, 0)) as rules, Transfers(rules):
        yield rules
