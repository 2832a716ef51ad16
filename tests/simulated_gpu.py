"""Two make-believe GPUs. Their tensors hold real values on the host, and obey CUDA's rules on mixing devices.

Importing this registers a backend with torch for good, so only a process of its own may do it.
"""

from collections import Counter
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from unittest.mock import patch

import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    return_and_correct_aliasing,
)
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("gpu")
torch.gpu.get_rng_state, torch.gpu.set_rng_state = (lambda *_: torch.zeros(1)), (lambda *_: None)
FIRST, SECOND, HOST = torch.device("gpu", 0), torch.device("gpu", 1), torch.device("cpu")
aten = torch.ops.aten
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


@dataclass
class Card:
    """What the devices can do, and what they have been asked to."""

    capability: int = 8
    products: Counter = field(default_factory=Counter)  # of bfloat16 into float32, "done" and "refused"
    largest: int = 0  # bytes of one new tensor


CARD = Card()


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda = True

    def __new__(cls, values, device):
        layout = {
            "strides": values.stride(),
            "storage_offset": values.storage_offset(),
            "dtype": values.dtype,
        }
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=device, **layout)
        tensor.held = values
        return tensor

    def __repr__(self):
        return f"{self.held} on {self.device}"

    def numpy(self, **_):
        raise TypeError(f"can't convert {self.device} device type tensor to numpy")

    def tolist(self):
        return self.held.tolist()

    def data_ptr(self):
        return self.held.data_ptr()

    def untyped_storage(self):
        return self.held.untyped_storage()

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return _launch(function, args, kwargs or {})


def _home(function, args, kwargs):
    """The device of the result, if CUDA would allow the call."""
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    if (asked := kwargs.get("device")) is not None:
        return FIRST if asked == torch.device("gpu") else asked
    if function is aten.copy_.default:
        return args[0].device
    if function.overloadpacket in INDEXING:  # indices may come from the host
        tensors = [x for x in tensors if not (x.device == HOST and any(x is index for index in args[1]))]
    written = args[0] if function._schema.is_mutable else None
    devices = {x.device for x in tensors if x.device != HOST or x.dim() or x is written}
    if len(devices) > 1:
        raise RuntimeError(
            f"Expected all tensors to be on the same device in {function}, but found {devices}"
        )
    return devices.pop()


def _kernel(function, args, kwargs):
    if function is aten.mm.dtype:
        CARD.products["done" if CARD.capability >= 8 else "refused"] += 1
        if CARD.capability < 8:
            raise RuntimeError(
                "gemm of BFloat16 into float is only supported with compute capability 8.0 or higher"
            )
        assert args[0].dtype == args[1].dtype == torch.bfloat16
        return args[0].float() @ args[1].float()
    if function is aten._fused_sdp_choice.default:
        return 0
    return (aten.convolution.default if function is aten.convolution_overrideable.default else function)(
        *args, **kwargs
    )


def _launch(function, args, kwargs):
    device = _home(function, args, kwargs)
    given = {id(x.held): x for x in tree_leaves((args, kwargs)) if isinstance(x, Remote)}
    own_args, own_kwargs = tree_map_only(Remote, lambda x: x.held, (args, kwargs))
    own_kwargs |= {name: value for name, value in (("device", HOST), ("pin_memory", False)) if name in kwargs}
    if function is aten._to_copy.default and device != args[0].device:
        own_kwargs["non_blocking"] = False
    with _disable_current_modes():
        result = _kernel(function, own_args, own_kwargs)
    if function is aten.copy_.default:
        return args[0]
    if device == HOST:
        return result
    if torch.Tag.inplace_view in function.tags:
        return return_and_correct_aliasing(function, args, kwargs, args[0])

    def placed(values):
        if function._schema.is_mutable and id(values) in given:
            return given[id(values)]
        if not function.is_view:
            CARD.largest = max(CARD.largest, values.nbytes)
        return Remote(values, device)

    return tree_map_only(torch.Tensor, placed, result)


class _Factories(TorchDispatchMode):
    """Catches the calls that name a device and are given no tensor on it."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if Remote in types or getattr(kwargs.get("device"), "type", None) == "gpu":
            return _launch(function, args, kwargs)
        return function(*args, **kwargs)


def _empty(size, stride=None, dtype=None, device=FIRST, **_):
    values = (
        torch.empty(size, dtype=dtype) if stride is None else torch.empty_strided(size, stride, dtype=dtype)
    )
    return Remote(values, torch.device("gpu", device.index or 0))


def _copy(source, target, non_blocking=False):
    getattr(target, "held", target).copy_(getattr(source, "held", source))
    return target


# torch.tensor(..., device=) goes past every mode, to these.
_KERNELS = torch.library.Library("aten", "IMPL")
for _name, _function in (("empty_strided", _empty), ("empty.memory_format", _empty), ("_copy_from", _copy)):
    _KERNELS.impl(_name, _function, "PrivateUse1")


@contextmanager
def simulated(capability=8):
    CARD.__init__(capability)
    with (
        patch("torch.autocast", lambda *_, **__: nullcontext()),
        patch("torch.accelerator.empty_cache"),
        torch.autograd.set_multithreading_enabled(False),
        _Factories(),
    ):
        yield CARD


def moved(model, device=FIRST):
    """The model itself, with its tensors on the device. Tied weights stay tied."""
    done = {}
    for module in model.modules():
        for table in (module._parameters, module._buffers):
            for name, tensor in table.items():
                if tensor is not None:
                    if id(tensor) not in done:
                        new = getattr(tensor, "held", tensor).detach().clone()
                        new = new if device == HOST else Remote(new, device)
                        done[id(tensor)] = (
                            tensor,
                            torch.nn.Parameter(new) if table is module._parameters else new,
                        )
                    table[name] = done[id(tensor)][1]
    return model


def spread(model, second, device=SECOND):
    """As `device_map` leaves a model: the `second` modules lie on the other device, and their inputs follow them."""
    moved(model)
    for module in second:
        add_hook_to_module(moved(module, device), AlignDevicesHook(device))
    return add_hook_to_module(model, AlignDevicesHook(FIRST, io_same_device=True))
