"""The one home of torch's private names.

Any release of torch may drop one. So each has a stand-in, with which torchmx still imports and
gives the same results. Where the question is whether torch is watching a call, the stand-in says
that it is, and the call then goes through the dispatcher.

Methods that torch means subclasses to use, such as `Module._apply`, are not listed.
"""

import contextlib
import pkgutil
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler

Function = TypeVar("Function", bound=Callable[..., Any])

# What was sought, as "module:attribute", and whether it is there.
FOUND: dict[str, bool] = {}


def _find(name: str, stand_in: Any = None) -> Any:
    try:
        found, FOUND[name] = pkgutil.resolve_name(name), True
    except (ImportError, AttributeError):
        found, FOUND[name] = stand_in, False
    return found


def _has(name: str) -> bool:
    _find(name)
    return FOUND[name]


def _always(*arguments: object) -> bool:
    return True


def _never(*arguments: object) -> bool:
    return False


# The file of torch's extension module, without which there is no torch to import.
EXTENSION_PATH: str = torch._C.__file__


# Who may be watching a call.

in_dispatch_mode: Callable[[], object] = _find("torch._C:_len_torch_dispatch_stack", _always)
in_function_mode: Callable[[], bool] = _find("torch._C:_is_torch_function_mode_enabled", _always)
in_torch_func: Callable[[], bool] = _find("torch._C:_are_functorch_transforms_active", _always)
in_jit_trace: Callable[[], bool] = _find("torch._C:_is_tracing", _always)
# These two are variables of modules, which pyx/bindings/direct.pyx reads from their dictionaries.
PROFILER_FLAG = "_is_profiler_enabled"
PROFILER_STATE: dict[str, Any] = (
    vars(profiler) if _has(f"torch.autograd.profiler:{PROFILER_FLAG}") else {PROFILER_FLAG: True}
)
FORWARD_LEVEL = "_current_level"
_HAS_FORWARD_LEVEL = _has(f"torch.autograd.forward_ad:{FORWARD_LEVEL}")
FORWARD_STATE: dict[str, Any] = vars(forward_ad) if _HAS_FORWARD_LEVEL else {FORWARD_LEVEL: 0}

# In torch 2.11, torch.compiler.is_exporting() is true under torch.compile too, while the flag
# behind it is right. Later releases need no flag, and the newest have none.
_HAS_EXPORT_FLAG = torch.__version__ < "2.13" and _has("torch.compiler:_is_exporting_flag")
_tracing_context = _find("torch._guards:TracingContext.try_get", lambda: None)
_backward_task = _find("torch._C:_current_graph_task_id", lambda: -1)
_forward_grad_is_on = _find("torch._C:_is_fwd_grad_enabled", _always)
# Given True, the hooks that take saved tensors, as activation checkpointing sets them, or None.
saved_tensor_hooks: Callable[[bool], Any] = _find(
    "torch._C._autograd:_top_saved_tensors_default_hooks", lambda ignore_tracing: None
)
# Autograd numbers its nodes as it makes them. This is the number of the next.
next_node_number: Callable[[], int] = _find("torch._C._autograd:_get_sequence_nr", lambda: 0)
_running_node = _find("torch._C:_current_autograd_node", lambda: None)
# Whether `torch.fx.symbolic_trace` is running, and no tracer of torch's that is built on it.
_fx_is_tracing = _find("torch.fx._symbolic_trace:is_fx_symbolic_tracing", _never)


def running_node() -> tuple[int, int]:
    """The number of this backward pass, and that of the node that it is running."""
    node = _running_node()
    return _backward_task(), -1 if node is None else node._sequence_nr()


def in_backward() -> bool:
    """Where a module is called only if activation checkpointing repeats its forward pass."""
    return bool(_backward_task() != -1)


def in_function_forward() -> bool:
    """Whether this is the `forward` of an autograd Function, as compiled training code is."""
    return not (_forward_grad_is_on() or torch.is_inference_mode_enabled())


def in_forward_mode() -> bool:
    return not _HAS_FORWARD_LEVEL or forward_ad._current_level >= 0


def is_exporting() -> bool:
    return torch.compiler._is_exporting_flag if _HAS_EXPORT_FLAG else torch.compiler.is_exporting()


def in_symbolic_trace() -> bool:
    # `make_fx` sets the same flag, and works through a dispatch mode.
    return bool(_fx_is_tracing()) and not in_dispatch_mode()


def compilation() -> object:
    """What stands for the compilation or export that this thread is in, or None."""
    return _tracing_context()


def in_compiler() -> bool:
    """Unlike `is_compiling` in torch 2.11, it is true while dynamo runs an op on fake tensors."""
    return _tracing_context() is not None


# Fake tensors.

FakeTensor: Any = _find("torch._subclasses.fake_tensor:FakeTensor", type("FakeTensor", (), {}))
active_fake_mode: Callable[[], object] = _find("torch._guards:active_fake_mode", lambda: None)
without_modes: Callable[[], contextlib.AbstractContextManager[Any]] = _find(
    "torch.utils._python_dispatch:_disable_current_modes", contextlib.nullcontext
)


# Operations with no public name.

# Unlike `torch.all`, it answers for the whole batch under vmap.
is_all_true: Callable[[Tensor], Tensor] = _find("torch:_is_all_true", torch.all)


_assert_async = _find("torch:_assert_async", lambda condition, problem: None)


# It is public, but TorchScript is being removed: torch 2.16 has no `torch.jit.trace`.
script_if_tracing: Callable[[Function], Function] = _find(
    "torch.jit:script_if_tracing", lambda function: function
)


@script_if_tracing  # A trace would drop a plain assertion, whose result nothing uses.
def require_in_trace(condition: Tensor, problem: str) -> Tensor:
    if not bool(condition):
        raise RuntimeError(problem)
    return condition


def assert_in_graph(condition: Tensor, problem: str) -> None:
    """Record a check that raises when the compiled, exported or traced program runs."""
    (_assert_async if torch.compiler.is_compiling() else require_in_trace)(condition, problem)


def _empty_on_cpu(size: tuple[int, ...], stride: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(size, stride, dtype=dtype, device="cpu")


# What inductor's code allocates with. It skips the dispatcher, and takes a third of the time.
empty_on_cpu = _find("torch._C._dynamo.guards:_empty_strided_cpu", _empty_on_cpu)


def _stream_handle(device: int) -> int:
    return int(torch.cuda.current_stream(device).cuda_stream)


def _empty_on_cuda(size: tuple[int, ...], stride: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(size, stride, dtype=dtype, device="cuda")


def _find_for_cuda(name: str, stand_in: Function) -> Function:
    """Only CUDA builds of torch have these."""
    found: Function = _find(name, stand_in) if torch.version.cuda else stand_in
    return found


# The handle of a device's current stream, with no Stream object.
raw_cuda_stream = _find_for_cuda("torch._C:_cuda_getCurrentRawStream", _stream_handle)
# The public function runs three Python frames to see that CUDA is initialized.
current_cuda_device = _find_for_cuda("torch._C:_cuda_getDevice", torch.cuda.current_device)
# As `empty_on_cpu`, on the current device.
empty_on_cuda = _find_for_cuda("torch._C._dynamo.guards:_empty_strided_cuda", _empty_on_cuda)
_HAS_VERSION = _has("torch:Tensor._version")
_HAS_RAW_SPARSE = all([_has("torch:Tensor._values"), _has("torch:Tensor._indices")])


def version_of(tensor: Tensor) -> int:
    """How often torch has changed it in place."""
    return tensor._version if _HAS_VERSION else 0


def coo_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and values of a sparse tensor. torch's public methods need a coalesced one."""
    if _HAS_RAW_SPARSE:
        return tensor._indices(), tensor._values()
    return tensor.indices(), tensor.values()


def ragged_dim(tensor: Any) -> int:
    """Of a jagged tensor."""
    if hasattr(tensor, "_ragged_idx"):
        return int(tensor._ragged_idx)
    return next(dim for dim, size in enumerate(tensor.shape) if not isinstance(size, int))


def is_managed_by_fsdp(module: torch.nn.Module) -> bool:
    return "_is_fsdp_managed_module" in vars(module)


def exempt_from_fsdp(module: torch.nn.Module) -> None:
    """`fully_shard` passes over what `replicate` has marked. Unmarked, it refuses a DTensor."""
    # It is sought here, since that package takes a second to import.
    if (key := _find("torch.distributed._composable.contract:REGISTRY_KEY")) is not None:
        vars(module).setdefault(key, {}).setdefault("replicate", None)


def replace_local_part(tensor: Any, part: Tensor) -> None:
    """Of a DTensor that we made."""
    tensor._local_tensor = part


# Telling the compiler about our objects.


def mark_length_dynamic(tensor: Tensor) -> None:
    """Importing dynamo would take seconds. Unmarked, a length is dynamic once it has changed."""
    if (mark := getattr(sys.modules.get("torch._dynamo"), "maybe_mark_dynamic", None)) is not None:
        mark(tensor, 0)


_register_node = _find("torch.utils._pytree:register_pytree_node")
_AttributeKey = _find("torch.utils._pytree:GetAttrKey")


def register_tensor_bundle(
    kind: type, name: str, tensors: tuple[str, ...], context: str, assemble: Callable[..., Any]
) -> None:
    """Let export take a class as an input or a result.

    `tensors` names its tensor attributes, and `context` a tuple of ints. `assemble` takes them all.
    """
    if _register_node is None or _AttributeKey is None:
        return
    _register_node(
        kind,
        lambda bundle: ([getattr(bundle, x) for x in tensors], getattr(bundle, context)),
        lambda values, numbers: assemble(*values, numbers),
        serialized_type_name=name,
        to_dumpable_context=list,
        from_dumpable_context=tuple,
        flatten_with_keys_fn=lambda bundle: (
            [(_AttributeKey(x), getattr(bundle, x)) for x in tensors],
            getattr(bundle, context),
        ),
    )


_COLLATIONS = _find("torch.utils.data._utils.collate:default_collate_fn_map", {})


def register_collation(kind: type, collate: Callable[..., Any]) -> None:
    """Tell `default_collate` about a class, in the way that torch documents."""
    _COLLATIONS[kind] = collate
