"""Every use of PyTorch's private API. Each has a test that fails when a release of PyTorch changes it."""

import contextlib
import ctypes
import functools
import importlib
import inspect
import operator
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm  # noqa: F401
from torch.overrides import _get_current_function_mode_stack as function_modes  # noqa: F401
from torch.utils import checkpoint
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten  # noqa: F401

from qatkit.support.errors import QuantizationError
from qatkit.support.overriding import overridden

AnyFunction = TypeVar("AnyFunction", bound=Callable[..., Any])

# Autograd.


saved_tensor_hooks = functools.partial(torch._C._autograd._top_saved_tensors_default_hooks, True)
"""Returns the innermost pair of ``saved_tensors_hooks``, or None."""


push_saved_tensor_hooks = torch._C._autograd._push_saved_tensors_default_hooks
pop_saved_tensor_hooks = torch._C._autograd._pop_saved_tensors_default_hooks


def are_checkpoints(hooks: Any) -> bool:
    """Whether a pair of ``saved_tensors_hooks`` is that of a checkpoint's first run or of its second."""
    return getattr(hooks[0], "__module__", None) == checkpoint.__name__


def allows_saved_tensor_hooks() -> bool:
    return torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]


def in_function_forward() -> bool:
    """Whether an ``autograd.Function``, such as a reentrant checkpoint, is running its forward."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def in_backward() -> bool:
    """Whether a backward pass is running, so that a forward now is a checkpoint's rerun."""
    return torch._C._current_graph_task_id() != -1


def backward_keeps_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Return ``function.apply`` without functorch's bookkeeping, which takes longer than a small tensor's kernel."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


_REENTRANT = checkpoint.CheckpointFunction.forward.__code__
# Where torch has moved the work out of ``checkpoint`` to a place not known here, no holder is found, and that raises.
_CHECKPOINT = inspect.unwrap(getattr(checkpoint, "_checkpoint_impl", checkpoint.checkpoint)).__code__


def running_checkpoints(boundary: types.CodeType, depth: int) -> Iterator[tuple[Any, str]]:
    """Yield, for each checkpoint on the stack, the object and its attribute that hold what backward will rerun.

    The search ends at the ``depth``-th frame that runs ``boundary``. A checkpoint whose holder is not found raises.
    """
    frame: types.FrameType | None = sys._getframe(1)
    reentrant = False  # Whether the next checkpoint outward has shown its holder already.
    while frame is not None and depth:
        depth -= frame.f_code is boundary
        if frame.f_code is _REENTRANT:
            reentrant = True
            yield _holding(frame.f_locals.get("ctx"), "run_function")
        elif frame.f_code is _CHECKPOINT:
            generator = frame.f_locals.get("gen")
            if generator is None and reentrant:
                reentrant = False
            elif not getattr(generator, "gi_running", False):  # It runs only before and after the function does.
                suspended = getattr(generator, "gi_frame", None)
                yield _holding(suspended and suspended.f_locals.get("new_frame"), "recompute_fn")
        frame = frame.f_back


def _holding(holder: Any, attribute: str) -> tuple[Any, str]:
    if not hasattr(holder, attribute):
        raise QuantizationError(f"qatkit can't follow the checkpoints of torch {torch.__version__}; upgrade qatkit")
    return holder, attribute


# Tensors.

is_functorch_wrapped = torch._C._functorch.is_functorch_wrapped_tensor
has_storage = torch._C._has_storage
"""The batched gradients of ``torch.autograd.grad`` have none."""
is_functionalized = torch._is_functional_tensor


version: Callable[[Tensor], int] = operator.attrgetter("_version")
"""Returns the counter that each write in place raises."""


def base(x: Tensor) -> Tensor | None:
    """Return the tensor that ``x`` is a view of, if it is one."""
    return x._base


def storage_id(x: Tensor) -> int:
    return x.untyped_storage()._cdata


def tensor_users(x: Tensor) -> int:
    """Return a count of who holds ``x`` in C++, such as a graph that has saved it."""
    return x._use_count()  # type: ignore[attr-defined]


def storage_users(storage: torch.UntypedStorage) -> int:
    """Return how many tensors use ``storage``. The count is kept in C++, where the Python object is one more user."""
    return torch._C._storage_Use_Count(storage._cdata) - 1


def owns_storage(x: Tensor) -> bool:
    """Whether ``x`` is no view, and no other tensor uses its memory."""
    return not x._is_view() and storage_users(x.untyped_storage()) == 1


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy many tensors with one operator."""
    torch._foreach_copy_(list(targets), list(sources))


def local_window(x: Any) -> tuple[Sequence[int], Sequence[int]]:
    """Return the shape of this rank's part of a DTensor, and where in the whole it starts."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return compute_local_shape_and_global_offset(x.shape, x.device_mesh, x.placements)


# Modules.


def children(module: nn.Module) -> dict[str, Any]:
    """Return the module's own table of submodules, in which an edit takes effect."""
    return module._modules


def tensor_tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the module's own tables of parameters and of buffers, in which an edit takes effect."""
    return module._parameters, module._buffers


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks)


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    """Return the module's own tables of hooks around its forward and its ``state_dict``."""
    saving = [module._state_dict_hooks, module._state_dict_pre_hooks]
    loading = [module._load_state_dict_pre_hooks, module._load_state_dict_post_hooks]
    return [module._forward_hooks, module._forward_pre_hooks, *saving, *loading]


def hook_function(hook: Any) -> Any:
    """Return the function inside an entry of those tables."""
    return getattr(hook, "hook", getattr(hook, "func", hook))


def remove_hooks(module: nn.Module, unwanted: Callable[[Any], bool]) -> None:
    """Remove the module's own hooks whose function is ``unwanted``."""
    for hooks in hook_tables(module):
        for key in [key for key, hook in hooks.items() if unwanted(hook_function(hook))]:
            del hooks[key]


def before_load_state_dict(module: nn.Module, hook: Callable[..., None]) -> None:
    """Register a hook that does not get the module."""
    module._register_load_state_dict_pre_hook(hook)  # type: ignore[no-untyped-call]


def convolve(conv: nn.Conv2d, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Run ``conv`` with another weight and bias, and without its hooks."""
    return conv._conv_forward(x, weight, bias)


def onednn_pack(codes: Tensor, shape: Sequence[int], zero: int, convolution: Any) -> Tensor:
    """Lay out int8 weights for inputs of this shape and zero point. ``convolution`` holds its four options, if any."""
    if convolution is None:
        return torch.ops.onednn.qlinear_prepack(codes, None)
    return torch.ops.onednn.qconv_prepack(codes, codes.new_ones(1, dtype=torch.float32), 1.0, zero, *convolution, shape)


def onednn_product(
    x: Tensor, zero: int, packed: Tensor, steps: Tensor, bias: Tensor | None, convolution: Any
) -> Tensor:
    """Return the sums of uint8 inputs times packed weights, times a step for each output, in float32."""
    operands = x, 1.0, zero, packed, steps, torch.zeros_like(steps, dtype=torch.int64), bias
    op = torch.ops.onednn.qlinear_pointwise if convolution is None else torch.ops.onednn.qconv_pointwise
    return op.default(*operands, *(convolution or ()), 1.0, 0, torch.float32, "none", [], "")


def integer_matmul(a: Tensor, b: Tensor) -> Tensor:
    """Multiply two int8 matrices into int32."""
    return torch._int_mm(a, b)


def explicit_padding(conv: nn.Conv2d) -> list[int]:
    """Return the layer's padding as ``F.pad`` takes it."""
    return conv._reversed_padding_repeated_twice


def refresh_recurrent(module: nn.RNNBase) -> None:
    """Have a recurrent layer look up its weights again."""
    module._init_flat_weights()  # type: ignore[no-untyped-call]


def is_compiled(module: nn.Module) -> bool:
    """Whether ``module`` is what ``torch.compile`` returns, whose only child is the user's."""
    return "_orig_mod" in module._modules


def _check_padding_mask(*args: Any) -> None:
    if not torch.compiler.is_dynamo_compiling():  # Dynamo can't trace the check's messages.
        F._check_key_padding_mask(*args)  # type: ignore[attr-defined]


traceable_attention = types.FunctionType(
    F.multi_head_attention_forward.__code__,
    {**vars(F), "has_torch_function": lambda _: False, "_check_key_padding_mask": _check_padding_mask},
    argdefs=F.multi_head_attention_forward.__defaults__,
)
"""``multi_head_attention_forward``, less the check that hands the whole call to a mode, which then sees its ops."""

# Tracers.

mode_count = torch._C._len_torch_function_stack
mode_at = torch._C._get_function_stack_at
pop_mode = torch._C._pop_torch_function_stack
push_mode = torch._C._push_on_torch_function_stack
dispatch_mode_count = torch._C._len_torch_dispatch_stack
in_functorch_transform = torch._C._are_functorch_transforms_active


def in_transform() -> bool:
    """Whether ``torch.func`` or forward-mode differentiation is at work. Neither sees through a kernel."""
    return in_functorch_transform() or torch.autograd.forward_ad._current_level >= 0


def compile_error() -> type[Exception]:
    """Return the class of what ``torch.compile`` raises for code that it has to trace whole, and can't."""
    return importlib.import_module("torch._dynamo.exc").TorchDynamoException


is_jit_tracing = torch._C._is_tracing  # ``torch.jit.is_tracing`` adds two Python calls.
_HAS_EXPORTING_FLAG = hasattr(torch.compiler, "_is_exporting_flag")


def is_exporting() -> bool:
    """In torch 2.11, ``torch.compiler.is_exporting()`` is true under ``torch.compile`` as well."""
    return torch.compiler._is_exporting_flag if _HAS_EXPORTING_FLAG else torch.compiler.is_exporting()


def constant_result(function: AnyFunction) -> AnyFunction:
    """Do what ``torch.compiler.assume_constant_result`` does, without the seconds that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


_MODULE_CALL = nn.Module.__call__


@contextlib.contextmanager
def untracked_module_calls() -> Iterator[None]:
    """Call modules as eager PyTorch does. The ``__call__`` of torch.export loses count when a forward ends early."""
    tracked, nn.Module.__call__ = nn.Module.__call__, _MODULE_CALL  # type: ignore[method-assign]
    try:
        yield
    finally:
        nn.Module.__call__ = tracked  # type: ignore[method-assign]


class Placeholder(Tensor):
    """Stands for a tensor that a function mode has promised. No trace sees it made, and any op that gets it raises.

    Attributes:
        tensor: the promised one, once there is one.
    """

    tensor: Tensor | None = None
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls) -> "Placeholder":
        with torch._C.DisableTorchFunction():
            return Tensor._make_wrapper_subclass(cls, (0,), device=torch.device("cpu"))

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise NotImplementedError(f"{func} has got a placeholder")


@functools.cache
def _onnx_registry(build: Callable[..., Any], **options: Any) -> Any:
    return build(**options)


@contextlib.contextmanager
def onnx_exporter_without_rework() -> Iterator[None]:
    """Spare ``torch.onnx.export`` two things that it would work out again. No parameter does.

    It parses the source of all its translations for each export, and it runs every op of a trace once more to promote
    the types of a few. Within this context it must not get a ``custom_translation_table``, which would stay.
    """
    from torch.onnx._internal.exporter._registration import ONNXRegistry
    from torch.onnx._internal.fx.passes import type_promotion

    interpreter = type_promotion._TypePromotionInterpreter
    registry, promoting = functools.partial(_onnx_registry, ONNXRegistry.from_torchlib), interpreter.run_node

    def run_node(self: Any, node: Any) -> Any:
        is_known = node.op == "call_function" and isinstance(node.meta.get("val"), Tensor)
        if is_known and not type_promotion.get_type_promotion_rule(node, self.type_promotion_table):
            return node.meta["val"]
        return promoting(self, node)

    with (
        overridden(ONNXRegistry, "from_torchlib", staticmethod(registry)),
        overridden(interpreter, "run_node", run_node),
    ):
        yield


def data_dependent_errors() -> tuple[type[Exception], ...]:
    """Return what a trace raises when Python asks for the value of a tensor."""
    from torch._subclasses.fake_tensor import DataDependentOutputException
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    return DataDependentOutputException, GuardOnDataDependentSymNode


def quantized_ops() -> Any:
    """Return the quantize and dequantize ops that the backends of ``torch.export`` know."""
    import torch.ao.quantization.fx._decomposed

    return torch.ops.quantized_decomposed


def assume(condition: Any) -> None:
    """Tell ``torch.export`` that a condition on sizes holds."""
    torch._check(condition)


def size_guards(size: torch.SymInt) -> list[Any]:
    """Return, as SymPy's relations, all that the trace which ``size`` comes from has taken for granted."""
    sizes: Any = size.node.shape_env
    checks = [check for checks in sizes.deferred_runtime_asserts.values() for check in checks]
    return [sizes.replace(guard.expr) for guard in (*sizes.guards, *checks)]


def size_formula(size: torch.SymInt | torch.SymFloat | torch.SymBool) -> Any:
    """Return a traced size as SymPy's expression."""
    return size.node.expr


def size_function(formula: Any) -> Callable[[dict[str, int]], Any]:
    """Return a formula or a guard as a function of its symbols' values by name. SymPy's own is far slower."""
    from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
    from torch.utils._sympy.printers import PythonPrinter

    code, names = compile(PythonPrinter().doprint(formula), "size", "eval"), dict(SYMPY_INTERP)
    return lambda values: eval(code, names, values)


# Threads.


def openmp_parallel() -> Callable[[Any, Any], None] | None:
    """Return what calls a C function with one pointer on each of PyTorch's OpenMP threads, or None if it has none."""
    pointer, number = ctypes.c_void_p, ctypes.c_int
    if sys.platform == "win32":  # No runtime there has GNU's entry points. Intel's has Microsoft's, which torch calls.
        fork = _c_function(["libiomp5md.dll", "vcomp140.dll"], "_vcomp_fork", number, number, pointer, pointer)
        return fork and (lambda function, data: fork(1, 1, function, data))
    # A symbol is looked up in what a library links to, as well: GNU's runtime on Linux, and LLVM's on macOS.
    libraries = [torch._C.__file__, str(Path(torch.__file__).with_name("lib") / "libomp.dylib")]
    parallel = _c_function(libraries, "GOMP_parallel", pointer, pointer, number, number)
    return parallel and (lambda function, data: parallel(function, data, torch.get_num_threads(), 0))


def _c_function(libraries: list[str], name: str, *arguments: Any) -> Any:
    for library in libraries:
        with contextlib.suppress(OSError, AttributeError):
            function = getattr(ctypes.CDLL(library), name)
            function.argtypes, function.restype = arguments, None
            return function
    return None


# Precision.

_FAMILIES = (("generic", "all"), ("cuda", "all"), ("mkldnn", "all"))
_OPERATORS = tuple((backend, op) for backend in ("cuda", "mkldnn") for op in ("matmul", "conv", "rnn"))


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Have float32 products use all their bits, not those of TF32 or bfloat16, and then restore the user's settings.

    PyTorch keeps an older and a newer kind of setting, and raises on reading an older one that the newer contradict.
    A newer one that is ``"none"`` reads as its family's.
    """
    get, put = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
    effective = {key: get(*key) for key in _OPERATORS}
    with contextlib.ExitStack() as undo:
        for key in (*_FAMILIES, *_OPERATORS):
            own = get(*key)
            undo.callback(put, *key, own if own == effective.get(key, own) else "none")
            put(*key, "ieee" if key in effective else "none")
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        try:
            allowed = torch.backends.cudnn.allow_tf32
        except RuntimeError:
            allowed = True
        undo.callback(torch._C._set_cudnn_allow_tf32, allowed)
        torch._C._set_cudnn_allow_tf32(False)
        yield


@contextlib.contextmanager
def fast_products() -> Iterator[None]:
    """Inside ``full_precision``, let a GPU use TF32 for work whose own noise is far greater, such as an estimate."""
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False
