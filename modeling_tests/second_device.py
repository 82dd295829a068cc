"""An accelerator, emulated on the CPU, that notices what would fail on a GPU.

A tensor that is moved to `DEVICE` stays in main memory, but its storage is tagged and it reports that device. The
emulation knows which operations CUDA refuses. It knows nothing of kernels, memory or NCCL.
"""

import traceback
from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

import torch
from accelerate import PartialState
from accelerate.state import AcceleratorState
from torch.overrides import TorchFunctionMode
from transformers import TrainingArguments

from transformers_gloc import distributed

DEVICE = torch.device("cpu", 1)
#: These take tensors from both devices, and leave the first where it is.
CROSSING = {
    "copy_",
    "__set__",
    "_has_compatible_shallow_copy_type",
    "expand_as",
    "view_as",
    "__getitem__",
    "__setitem__",
}


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            if not isinstance(item, int | float):
                yield from tensors_in(item)


def is_there(tensor):
    return hasattr(tensor.untyped_storage(), "is_emulated")


def put_there(result):
    for tensor in tensors_in(result):
        tensor.untyped_storage().is_emulated = True
    return result


class SecondDevice(TorchFunctionMode):
    """`faults` says what a GPU would refuse, and where. `layers` counts the linear layers run there and on the host."""

    def __init__(self):
        super().__init__()
        self.faults, self.layers = set(), Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if func == torch.Tensor.device.__get__:
            return DEVICE if is_there(args[0]) else func(*args)
        if name in ("to", "cpu"):
            return self._move(func, args, kwargs)
        if name == "_parse_to":
            return func(*args, **kwargs)
        inputs = list(tensors_in((args, kwargs)))
        places = [is_there(tensor) for tensor in inputs]
        if any(places):
            self._check(name, args, kwargs, inputs, places)
        if name == "linear":
            self.layers["device" if places[0] else "host"] += 1
        if kwargs.get("device") is not None:
            goes_there = torch.device(kwargs["device"]) == DEVICE
            result = func(*args, **kwargs | {"device": "cpu"} if goes_there else kwargs)
            return put_there(result.clone() if name == "as_tensor" else result) if goes_there else result
        result = func(*args, **kwargs)
        return put_there(result) if (places[0] if name in CROSSING else any(places)) else result

    def _move(self, func, args, kwargs):
        tensor, goes_there = args[0], func.__name__ == "to" and is_there(args[0])
        for target in (*args[1:], kwargs.get("device")):
            if isinstance(target, torch.Tensor | torch.device | str):
                goes_there = is_there(target) if isinstance(target, torch.Tensor) else torch.device(target) == DEVICE
        result = func(*args, **kwargs)
        if result is tensor and goes_there != is_there(tensor):
            result = tensor.clone()
        return put_there(result) if goes_there else result

    def _check(self, name, args, kwargs, inputs, places):
        on_host = [tensor for tensor, there in zip(inputs, places, strict=True) if not there and tensor.dim()]
        if name in ("numpy", "__array__"):
            self._fault("NumPy reads the device's memory")
        elif name in ("__getitem__", "__setitem__"):
            if not places[0] and any(is_there(index) and index.dim() for index in tensors_in(args[1])):
                self._fault("an index on the device into a tensor on the host")
        elif on_host and name not in CROSSING and not name.startswith(("_foreach", "_fused")):
            self._fault(f"{name} mixes devices")
        mask = kwargs.get("attn_mask")
        if mask is not None and mask.requires_grad and not any(tensor.requires_grad for tensor in args[:3]):
            self._fault("only the mask of SDPA needs a gradient")

    def _fault(self, what):
        ours = [frame for frame in traceback.extract_stack() if "transformers_gloc" in frame.filename]
        self.faults.add(f"{what}, at {ours[-1].filename}:{ours[-1].lineno}" if ours else what)


@contextmanager
def second_device():
    """Within this, this package, accelerate and transformers choose the emulated device."""
    AcceleratorState._reset_state(reset_partial_state=True)
    own_device, processes = TrainingArguments.device.fget, distributed.Processes
    try:
        with (
            patch.object(PartialState, "set_device", lambda state: setattr(state, "device", DEVICE)),
            patch.object(TrainingArguments, "device", property(lambda args: own_device(args) and DEVICE)),
            patch.object(distributed, "Processes", lambda _, *rest: processes(DEVICE, *rest)),
            SecondDevice() as device,
        ):
            yield device
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
