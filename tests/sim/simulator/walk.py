"""Calls every public name of torch's device modules on the simulator: `python -m tests.sim.simulator.walk BACKEND`.

Each call must return, or say that it cannot be simulated. Arguments come from torch's own signatures, so a function
that a new torch adds is called too. Prints each name with its outcome, as JSON.
"""

import contextlib
import importlib
import inspect
import json
import os
import pkgutil
import re
import sys
import warnings
from pathlib import Path

import torch
import torchgen

import devsafe.sim

# These take a function, or are only raised.
NOT_CALLED = {"custom_fwd", "custom_bwd", "DeferredCudaCallError", "AcceleratorError", "OutOfMemoryError"}
MEMBERS = ("Stream", "Event", "ExternalStream")  # classes whose attributes are walked too


def modules(backend):
    packages = ["torch.accelerator"]
    if backend == "npu":
        yield from (torch.npu, torch.npu.random, torch.npu.memory, torch.npu.amp)
    else:
        packages.append(f"torch.{backend}")
    for package in packages:
        yield importlib.import_module(package)
        for child in pkgutil.walk_packages(sys.modules[package].__path__, f"{package}."):
            if "._" not in child.name:
                yield importlib.import_module(child.name)


def public(module):
    names = set(getattr(module, "__all__", ()))
    for name, value in vars(module).items():
        home = getattr(value, "__module__", None) or ""
        if not name.startswith("_") and callable(value) and home.startswith((module.__name__, "devsafe")):
            names.add(name)
    return sorted(names)


def arguments(backend, name):
    """Functions that make a value for each parameter name."""
    module = torch.get_device_module(backend)
    cards = range(module.device_count())

    def tensor(index=0, size=4):
        return torch.ones(size, device=f"{backend}:{index}")

    def finished_event():
        event = module.Event(enable_timing=True)
        event.record()
        event.synchronize()
        return event

    def outputs():
        return [tensor(index, 8 if name == "all_gather" else 2) for index in cards]

    constants = {
        **dict.fromkeys(("msg", "filename", "fname", "source", "path_to_so_file", "untuned_file"), "name"),
        **dict.fromkeys(("alloc_fn_name", "free_fn_name", "filename_pattern", "annotation", "path"), "name"),
        "output_file": "name",
        **dict.fromkeys(("seed", "size", "cycles", "duration", "iterations", "buffer_size", "code"), 1),
        **dict.fromkeys(("num_gpus", "num_ranks", "range_id", "count", "locality_domain_id"), 1),
        **dict.fromkeys(("res", "debug_mode", "data_ptr", "stream_ptr", "flags", "rank"), 0),
        **dict.fromkeys(("handle", "ipc_handle", "uid"), bytes(64)),
        **dict.fromkeys(("enable", "val", "value"), True),
        **dict.fromkeys(("_resource", "_device_id", "_owner"), 0),
        "fn": lambda *args: None,
        "fraction": 1.0,
        "devices": list(cards),
        "peer_device": cards[-1],
        "callables": torch.sin,
        "sample_args": (tensor().requires_grad_(),),
    }
    return {
        **{parameter: lambda value=value: value for parameter, value in constants.items()},
        **dict.fromkeys(("tensor", "obj"), tensor),
        **dict.fromkeys(("tensors", "inputs"), lambda: [tensor(index) for index in cards]),
        **dict.fromkeys(("event", "end_event"), finished_event),
        "outputs": outputs,
        "stream": torch.Stream if backend == "mps" else module.Stream,
        "streams": lambda: [module.Stream()],
        "s": lambda: tensor().untyped_storage(),
        "new_state": module.get_rng_state,
        "new_states": lambda: module.get_rng_state_all(),
        "mem_ptr": lambda: module.caching_allocator_alloc(8),
        "pool": lambda: module.MemPool(),
        "allocator": lambda: module.CUDAPluggableAllocator("name", "name", "name"),
        "cuda_graph": lambda: module.CUDAGraph(),
        "self": finished_event,
    }


def calls(function, backend, name):
    """Argument lists: the required parameters, and then each way to name a device."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # a native class
        parameters = []
    if name.endswith("Storage"):  # a typed storage takes no device
        parameters = []
    makers = arguments(backend, name)
    needs_devices = name in ("broadcast", "scatter")
    last = torch.get_device_module(backend).device_count() - 1
    forms = [last, f"{backend}:{last}", torch.device(backend, last)]
    if name == "device_index":
        forms = forms[:1]
    takes_device = [p for p in parameters if p.name in ("device", "device_index")]
    if not takes_device or takes_device[0].default is not inspect.Parameter.empty:
        forms = ["default", *(forms if takes_device else ())]
    for form in forms:
        args, kwargs = [], {}
        for p in parameters:
            required = p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
            if p in takes_device and form != "default":
                value = form
            elif required or (p.name == "devices" and needs_devices):
                value = makers[p.name]()
            else:
                continue
            if p.kind is p.POSITIONAL_ONLY:
                args.append(value)
            else:
                kwargs[p.name] = value
        if name == "execute_on_streams":  # it needs one of its optional sequences
            args = [kwargs.pop("streams"), kwargs.pop("fn"), [0]]
        yield args, kwargs


def exercise(value, backend, name):
    if not callable(value) or name in NOT_CALLED:
        return
    for args, kwargs in calls(value, backend, name):
        result = value(*args, **kwargs)
        if isinstance(result, contextlib.AbstractContextManager):
            with result:
                pass


def outcome(action, *args):
    try:
        action(*args)
    except Exception as error:
        if isinstance(error, NotImplementedError) and "cannot be simulated" in str(error):
            return "refused"
        return f"{type(error).__name__}: {error}"
    return "works"


def exercise_member(kind, backend, name):
    if backend == "mps" and name in ("native_handle", "wait_event", "wait_stream"):
        return  # torch.Stream's own, which have no signature to go by
    if name == "ipc_handle" and backend == "cuda":
        instance = kind(interprocess=True)
    elif kind.__name__ == "Event":
        instance = arguments(backend, name)["event"]()
    else:
        args, kwargs = next(calls(kind, backend, name))
        instance = kind(*args, **kwargs)
    exercise(getattr(instance, name), backend, name)


def signatures(backend):
    found = {}
    for module in modules(backend):
        for name in public(module):
            if inspect.isfunction(value := getattr(module, name, None)):
                found[f"{module.__name__}.{name}"] = str(inspect.signature(value))
    return found


def stub_fields(class_name):
    """The attributes that torch's type stubs give a native class."""
    stubs = (Path(torch.__file__).with_name("_C") / "__init__.pyi").read_text()
    body = stubs.partition(f"\nclass {class_name}")[2].partition("\n\n")[0]
    return [line.split(":")[0].strip() for line in body.splitlines()[1:] if ": " in line]


def operators_for_cuda_only():
    """The operators that have a kernel for CUDA and none for the CPU, each with that kernel's dispatch key."""
    table = Path(torchgen.__file__).with_name("packaged") / "ATen/native/native_functions.yaml"
    for entry in re.split(r"^- func: ", table.read_text(), flags=re.MULTILINE)[1:]:
        lines = re.findall(r"^    ([\w, ]+): \w+", entry, flags=re.MULTILINE)
        keys = {key.strip() for line in lines for key in line.split(",")}
        for key in sorted(keys):
            has_fallback = key == "CUDA" and any(other.startswith("Composite") for other in keys)
            if key.endswith("CUDA") and key.replace("CUDA", "CPU") not in keys and not has_fallback:
                yield entry.partition("(")[0], key


def call_operator(name, key):
    """With arguments of the right types. An operator that is refused never looks at their values."""
    packet, _, overload = name.partition(".")
    operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
    tensor = torch.ones(2, 2, device="cuda")
    layouts = {
        "SparseCUDA": tensor.to_sparse,
        "SparseCsrCUDA": tensor.to_sparse_csr,
        "NestedTensorCUDA": lambda: torch.nested.nested_tensor([tensor]),
        "QuantizedCUDA": lambda: torch.quantize_per_tensor(tensor, 1.0, 0, torch.qint8),
    }
    tensor = layouts.get(key, tensor.clone)()
    values = {"Tensor": tensor, "int": 1, "float": 0.5, "number": 1, "bool": False, "str": ""}
    values["Stream"] = torch.Stream("cuda")
    kwargs = {}
    for argument in operator._schema.arguments:
        kind = str(argument.type)
        if argument.name == "device":
            kwargs["device"] = tensor.device
        elif argument.has_default_value():
            continue
        elif kind.startswith("Optional"):
            kwargs[argument.name] = None
        elif kind.startswith("List"):
            kwargs[argument.name] = [values[kind[5:-1]]] * (argument.N or 1)
        else:
            kwargs[argument.name] = values[kind]
    operator(**kwargs)


def walk_operators():
    """ "supplied" means that the simulator has a kernel of its own, whose values tests/device checks."""
    outcomes = {}
    for name, key in operators_for_cuda_only():
        kernels = torch._C._dispatch_dump(f"aten::{name}").splitlines()
        if any(line.startswith(f"{key}: ") and "kernels/__init__.py" in line for line in kernels):
            outcomes[f"aten::{name} {key}"] = "supplied"
        else:
            outcomes[f"aten::{name} {key}"] = outcome(call_operator, name, key)
    return outcomes


def walk(backend):
    before = {} if backend == "npu" else signatures(backend)
    devsafe.sim.install(backend)
    outcomes = {}
    for module in modules(backend):
        for name in public(module):
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            outcomes[path] = outcome(exercise, value, backend, name)
            if name in MEMBERS:
                for member in (member for member in dir(value) if not member.startswith("_")):
                    outcomes[f"{path}.{member}"] = outcome(exercise_member, value, backend, member)
    if backend == "cuda":
        for field in stub_fields("_CudaDeviceProperties"):
            outcomes[f"properties.{field}"] = outcome(getattr, torch.cuda.get_device_properties(), field)
        outcomes |= walk_operators()
    after = signatures(backend)
    for path, signature in before.items():
        if after.get(path) != signature and outcomes.get(path) != "refused":
            outcomes[path] = f"the signature was {signature}, and is {after.get(path)}"
    return outcomes


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
        result = walk(sys.argv[1])
    print(json.dumps(result, indent=0))
