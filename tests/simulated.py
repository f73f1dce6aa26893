"""A second device that computes on the CPU, and holds code to a GPU's rules. It counts operations and waits."""

import contextlib
import copy
from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from harness.engine import loop
from harness.engine.backends.probe import choose_backend
from tests.models import random_ids

# Every build of torch knows this name, and nothing else in a step uses it.
DEVICE = torch.device("meta")
_CPU = torch.device("cpu")
_SEQUENCES = (tuple, list)
_NUMBERS = (int, float, bool)
_MOVES = {"to", "_to_copy", "copy_"}
# The host needs their result, or their result's shape.
_WAITS = {"item", "_local_scalar_dense", "is_nonzero", "equal", "nonzero", "masked_select", "bincount", "_unique2"}


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        tensor = cls._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=DEVICE
        )
        tensor.values_on_cpu = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise RuntimeError(f"{func} was called outside the simulation")

    def tolist(self):
        return self.cpu().tolist()


def _mapped(change, value):
    """torch's own tree_map would take most of the simulation's time."""
    if isinstance(value, _SEQUENCES):
        return type(value)([_mapped(change, item) for item in value])
    return change(value)


def _leaves(value):
    found = []
    _mapped(found.append, value)
    return found


class _Arguments:
    """What an operation was given: our tensors, the host's, and the devices that it names."""

    def __init__(self):
        self.ours, self.hosts, self.devices = [], [], []

    def on_cpu(self, values):
        plain = []
        for value in values:
            kind = type(value)
            if kind is OnDevice:
                self.ours.append(value)
                value = value.values_on_cpu
            elif kind is torch.device:
                self.devices.append(value)
                value = _CPU
            elif kind in _SEQUENCES:
                value = kind(self.on_cpu(value))
            elif kind not in _NUMBERS and isinstance(value, torch.Tensor):
                self.hosts.append(value)
            plain.append(value)
        return plain


class Simulation(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = self.waits = 0
        self.capturing = None
        self.sync_debug_mode = "default"

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing is compiled, and the guard against it is slow

    def wait(self, *_):
        if self.capturing:
            raise RuntimeError("operation not permitted when stream is capturing")
        if self.sync_debug_mode == "error":
            raise RuntimeError("called a synchronizing CUDA operation")
        self.waits += 1

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        given = _Arguments()
        plain_args = given.on_cpu(args)
        plain_kwargs = dict(zip(kwargs, given.on_cpu(kwargs.values()), strict=True)) if kwargs else {}
        ours, hosts, asked = given.ours, given.hosts, given.devices[0] if given.devices else None
        ends_on_device = isinstance(args[0], OnDevice) if name == "copy_" else asked == DEVICE if asked else bool(ours)
        self.operations += 1
        if name in _MOVES and (hosts if ends_on_device else ours):
            names = (argument.name for argument in func._schema.arguments)
            if self.capturing or not (
                ends_on_device and (dict(zip(names, args, strict=False)) | kwargs).get("non_blocking")
            ):
                self.wait()
            if name != "copy_":
                plain_args[0] = plain_args[0].clone()
        elif ours and hosts and any(tensor.dim() for tensor in hosts):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {func}")
        elif ours and (name in _WAITS or (name == "index" and any(own.dtype == torch.bool for own in ours[1:]))):
            self.wait()

        if self.capturing and ends_on_device:
            result = self.capturing.record(func, plain_args, plain_kwargs)
        else:
            result = func(*plain_args, **plain_kwargs)

        def placed(value):
            for tensor in ours:
                if tensor.values_on_cpu is value:
                    return tensor
            return OnDevice(value) if isinstance(value, torch.Tensor) else value

        return _mapped(placed, result) if ends_on_device else result

    def launch(self, launch, program, grid, arguments):
        """Runs a Triton program in the interpreter, or adds it to the graph that is being captured."""
        given = _Arguments()
        plain = dict(zip(arguments, given.on_cpu(arguments.values()), strict=True))
        assert not given.hosts
        self.operations += 1

        def run():
            with _disable_current_modes():
                launch(program, grid, plain)
            return ()

        if self.capturing:
            self.capturing.steps.append((run, (), {}, ()))
        else:
            run()

    def backend_for(self, model, kernel="auto"):
        model = copy.deepcopy(model)
        for module in model.modules():
            for store in (module._parameters, module._buffers):
                store.update({name: OnDevice(own.detach().clone()) for name, own in store.items() if own is not None})
        return choose_backend(model, random_ids(12), model.config.max_position_embeddings, kernel)


class Graph:
    """As a CUDA graph, it repeats operations on the very tensors that it saw, and its capture changes nothing."""

    def __init__(self):
        self.steps, self.overwritten = [], []
        self.memory = None

    def record(self, func, args, kwargs):
        if func._schema.is_mutable:
            target = kwargs.get("out", args[0])
            self.overwritten.append((target, target.clone()))
        self.steps.append((func, args, kwargs, result := func(*args, **kwargs)))
        return result

    def replay(self):
        for func, args, kwargs, result in self.steps:
            for old, new in zip(_leaves(result), _leaves(func(*args, **kwargs)), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)

    def pool(self):
        return self.memory


def stand_in_for_cuda(monkeypatch):
    """Lets CUDA graphs be captured where there is no CUDA. Until more is patched, a capture records nothing."""
    for name in ("device", "stream"):
        monkeypatch.setattr(torch.cuda, name, contextlib.nullcontext)
    for name in ("synchronize", "get_sync_debug_mode", "set_sync_debug_mode"):
        monkeypatch.setattr(torch.cuda, name, lambda *given: None)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "Stream", torch.device)
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, **options: contextlib.nullcontext())


@contextlib.contextmanager
def simulated(monkeypatch):
    simulation = Simulation()

    @contextlib.contextmanager
    def capture(graph, pool, **options):
        graph.memory = pool or object()
        simulation.capturing = graph
        try:
            yield
        finally:
            simulation.capturing = None
            for target, before in reversed(graph.overwritten):
                target.copy_(before)

    stand_in_for_cuda(monkeypatch)
    monkeypatch.setattr(loop, "synchronize", simulation.wait)
    monkeypatch.setattr(torch.cuda, "synchronize", simulation.wait)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", partial(setattr, simulation, "sync_debug_mode"))
    monkeypatch.setattr(torch.cuda, "graph", capture)
    with torch.inference_mode(), simulation:
        yield simulation
