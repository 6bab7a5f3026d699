"""A pretend accelerator: its tensors are computed on the CPU but follow CUDA's and MPS's rules.

Each wait for it is counted. Registering a backend cannot be undone,
so only the process that runs `on_accelerator.py` imports this.
"""

import sys
from collections import Counter
from pathlib import Path

import torch
from torch.utils import _pytree as tree
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing

aten = torch.ops.aten
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_SIZED_BY_DATA = {aten._local_scalar_dense, aten.nonzero, aten.bincount, aten._unique2, aten.equal}
WAITS = Counter()  # by the file and line in the package that waited


class _Backend(backend_registration._DummyBackendModule):
    seed = None  # stands for the state of its generator

    def manual_seed_all(self, seed):
        self.seed = seed

    def get_rng_state(self, device):
        return self.seed

    def set_rng_state(self, state, device):
        self.seed = state

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]


backend_registration._setup_privateuseone_for_python_backend("pretend", _Backend())
DEVICE = torch.device("pretend:0")


def _wait():
    frame = sys._getframe()
    while frame and "untrojan" not in Path(frame.f_code.co_filename).parts[-3:-1]:
        frame = frame.f_back
    if frame:
        WAITS[f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"] += 1


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        tensor = cls._make_wrapper_subclass(
            cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=DEVICE
        )
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})

    def __tensor_flatten__(self):
        return ["host"], None

    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return Remote(parts["host"])

    def tolist(self):
        return self.cpu().tolist()


def _run(func, args, kwargs):
    tensors = [leaf for leaf in tree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    remote, local = ([one for one in tensors if isinstance(one, Remote) == side] for side in (True, False))
    lands_remote = kwargs["device"].type != "cpu" if kwargs.get("device") else bool(remote)
    if not remote and not lands_remote:
        return func(*args, **kwargs)
    if lands_remote and torch.float64 in (kwargs.get("dtype"), *(one.dtype for one in remote)):
        raise TypeError("Apple's GPUs have no float64.")
    if func.overloadpacket is aten._adaptive_avg_pool2d and any(
        a % b for a, b in zip(args[0].shape[-2:], args[1], strict=True)
    ):
        raise RuntimeError("Apple's GPUs pool only sides that divide evenly.")
    name, crossing = func.overloadpacket, bool(local) if lands_remote else True
    if name in _INDEXING:
        if not isinstance(args[0], Remote):
            raise RuntimeError("A CPU tensor is indexed by one on the accelerator.")
        if len(args) > 2 and not isinstance(args[2], Remote) and args[2].ndim:
            raise RuntimeError("CPU values are put into a tensor on the accelerator.")
        crossing = any(one is not None and (one.dtype == torch.bool or one.is_cpu) for one in args[1])
    elif local and remote and name is not aten.copy_:
        crossing = False
        if any(one.ndim for one in local) or not (torch.Tag.pointwise in func.tags or name is aten.fill_):
            raise RuntimeError(f"{func} has tensors on both the CPU and the accelerator.")
    if crossing or name in _SIZED_BY_DATA:
        _wait()
    on_host = tree.tree_map_only(
        Remote, lambda one: one.host, (args, kwargs | {"device": None} if "device" in kwargs else kwargs)
    )
    result = func(*on_host[0], **on_host[1])
    if not lands_remote or (name is aten.copy_ and not isinstance(args[0], Remote)):
        return result
    return return_and_correct_aliasing(func, args, kwargs, tree.tree_map_only(torch.Tensor, Remote, result))


class Accelerator(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})


# torch.tensor(..., device=...) goes past dispatch modes.
@torch.library.impl("aten::empty_strided", "privateuseone")
def _empty_strided(size, stride, dtype=None, **_):
    return Remote(torch.empty_strided(size, stride, dtype=dtype, device="cpu"))


@torch.library.impl("aten::_copy_from", "privateuseone")
def _copy_from(source, target, non_blocking=False):
    _wait()
    target.host.copy_(source)
    return target
