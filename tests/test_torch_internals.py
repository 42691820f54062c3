"""What qatkit relies on in PyTorch's private API. A failure here means that a release of PyTorch has changed it."""

import ast
import contextlib
import ctypes
import inspect
import re
import runpy
import sys
import types
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import disable_saved_tensors_hooks, saved_tensors_hooks
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint, checkpoint_sequential, noop_context_fn
from torch.utils.flop_counter import FlopCounterMode

from qatkit.support import torch_internals as internals
from qatkit.support.errors import QuantizationError
from tests.support import needs_integer_kernels

either_checkpoint = pytest.mark.parametrize("reentrant", [False, True])


def leaf():
    return torch.ones(3, requires_grad=True)


def same(x):
    return x


class Calling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, function):
        function()
        return x * 2

    @staticmethod
    def backward(ctx, g):
        return g * 3, None


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Recording(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.calls.append(function)
        return function(*args, **(kwargs or {}))


def during_backward(function, **options):
    x, found = leaf(), []
    x.register_hook(lambda g: found.append(function()))
    x.sum().backward(**options)
    return found[0]


def test_a_hook_is_found_inside_its_entry():
    module, hook = nn.Linear(2, 2), lambda *_: None
    module.register_load_state_dict_pre_hook(hook)
    (entry,) = (entry for table in internals.hook_tables(module) for entry in table.values())
    assert entry is not hook and internals.hook_function(entry) is hook


def test_module_calls_can_be_hidden_from_a_tracer(monkeypatch):
    monkeypatch.setattr(nn.Module, "__call__", lambda *_: "tracked")
    with internals.untracked_module_calls():
        assert nn.Identity()("own") == "own"
    assert nn.Identity()("own") == "tracked"


def test_a_branch_on_a_value_raises_a_known_type():
    class Branching(nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    with pytest.raises(internals.data_dependent_errors()):
        torch.export.export(Branching(), (torch.ones(2),), strict=False)


def test_fast_products_turns_on_tf32_for_a_while():
    start = precisions()
    with internals.full_precision():
        exact = precisions()
        with internals.fast_products():
            assert torch.backends.cuda.matmul.allow_tf32
        assert precisions() == exact
    assert precisions() == start


def test_every_member_is_tested():
    tree = ast.parse(inspect.getsource(internals))
    names = [node.name for node in tree.body if isinstance(node, ast.FunctionDef)]
    names += [node.targets[0].id for node in tree.body if isinstance(node, ast.Assign)]
    tested = set(re.findall(r"internals\.(\w+)", Path(__file__).read_text()))
    assert {name for name in names if not name.startswith("_")} - tested == {"AnyFunction"}


def test_saved_tensor_hooks_are_the_innermost_pair():
    assert internals.saved_tensor_hooks() is None
    with saved_tensors_hooks(same, same), saved_tensors_hooks(torch.clone, torch.detach):
        assert internals.saved_tensor_hooks() == (torch.clone, torch.detach)


def test_saved_tensor_hooks_are_pushed_and_popped():
    internals.push_saved_tensor_hooks(torch.clone, same)
    assert internals.saved_tensor_hooks() == (torch.clone, same)
    internals.pop_saved_tensor_hooks()
    assert internals.saved_tensor_hooks() is None


def test_a_checkpoints_hooks_are_told_from_others_in_both_of_its_runs():
    found = []

    def function(x):
        found.append(internals.are_checkpoints(internals.saved_tensor_hooks()))
        return x.exp()

    checkpoint(function, leaf(), use_reentrant=False).sum().backward()
    assert found == [True, True] and not internals.are_checkpoints((same, same))


def test_the_innermost_mode_can_be_taken_off_and_put_back():
    with Recording() as mode:
        assert (internals.mode_count(), internals.mode_at(0), internals.pop_mode()) == (1, mode, mode)
        assert internals.mode_count() == 0
        internals.push_mode(mode)


def test_the_standard_quantize_ops_are_there():
    codes = internals.quantized_ops().quantize_per_tensor(torch.tensor([0.5, 99.0]), 0.25, -3, -128, 127, torch.int8)
    assert codes.tolist() == [-1, 127]


def test_saved_tensor_hooks_can_be_forbidden():
    assert internals.allows_saved_tensor_hooks()
    with disable_saved_tensors_hooks("no"):
        assert not internals.allows_saved_tensor_hooks()


def test_a_functions_forward_is_told_from_other_code_without_gradients():
    found = []
    Calling.apply(leaf(), lambda: found.append(internals.in_function_forward()))
    assert found == [True]
    for context in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with context():
            assert not internals.in_function_forward()


def test_backward_is_noticed():
    assert during_backward(internals.in_backward)
    assert not internals.in_backward()


@pytest.mark.parametrize("keep", [False, True])
def test_backward_tells_whether_it_keeps_the_graph(keep):
    assert during_backward(internals.backward_keeps_graph, retain_graph=keep) == keep


def test_a_callback_runs_once_all_gradients_are_in():
    x, found = leaf(), []
    y = x * 2
    y.register_hook(lambda g: internals.after_backward(lambda: found.append(x.grad.tolist())))
    y.sum().backward()
    assert found == [[2, 2, 2]]


def test_a_bare_apply_runs_forward_and_backward():
    x = leaf()
    y = internals.bare_apply(Calling)(x, list)
    y.sum().backward()
    assert (y.tolist(), x.grad.tolist()) == ([2, 2, 2], [3, 3, 3])


def boundary(function, *args, **kwargs):
    return function(*args, **kwargs)


class Probe(nn.Module):
    """Notes the checkpoints that each of its calls runs in."""

    def __init__(self, depth=1, search=internals.running_checkpoints):
        super().__init__()
        self.depth, self.search, self.found = depth, search, []

    def forward(self, x):
        self.found.append(list(self.search(boundary.__code__, self.depth)))
        return x.sin()

    @property
    def counts(self):
        return [len(found) for found in self.found]


@either_checkpoint
def test_backward_reruns_what_a_checkpoints_holder_holds(reentrant):
    probe, reruns = Probe(), []
    y = checkpoint(probe, leaf(), use_reentrant=reentrant)
    ((holder, attribute),) = probe.found[0]
    original = getattr(holder, attribute)
    setattr(holder, attribute, lambda *args: (reruns.append(True), original(*args))[1])
    holder.takes_new_attributes = True
    y.sum().backward()
    assert reruns == [True]
    assert probe.counts == [1, 0]


@pytest.mark.filterwarnings("ignore:None of the inputs")
@either_checkpoint
@pytest.mark.parametrize("inner", [False, True])
@pytest.mark.parametrize(("depth", "count"), [(1, 1), (2, 2)])
def test_nested_checkpoints_are_found_up_to_the_boundary(reentrant, inner, depth, count):
    probe = Probe(depth)
    y = checkpoint(partial(boundary, checkpoint, probe, use_reentrant=inner), leaf(), use_reentrant=reentrant)
    y.sum().backward()
    assert len({id(holder) for holder, _ in probe.found[0]}) == count
    assert set(probe.counts[1:]) <= {0, 1} and probe.counts[-1] == 0


@pytest.mark.filterwarnings("ignore:None of the inputs")
@either_checkpoint
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, partial(saved_tensors_hooks, same, same)])
def test_checkpoints_are_followed_without_gradients_and_under_other_hooks(reentrant, context):
    probe, x = Probe(), leaf()
    with context():
        probe(x)
        checkpoint(probe, x, use_reentrant=reentrant)
    assert probe.counts == [0, 1]


@either_checkpoint
def test_the_last_segment_of_a_sequence_is_in_no_checkpoint(reentrant):
    probe = Probe()
    checkpoint_sequential([probe, probe], 2, leaf(), use_reentrant=reentrant).sum().backward()
    assert probe.counts == [1, 0, 0]


def test_another_function_and_a_checkpoints_setup_are_no_checkpoints():
    probe = Probe()
    Calling.apply(leaf(), lambda: probe(leaf()))
    checkpoint(torch.sin, leaf(), use_reentrant=False, context_fn=lambda: (probe(leaf()), noop_context_fn())[1])
    assert probe.counts == [0, 0]


@pytest.mark.parametrize(
    ("reentrant", "name"),
    [
        (False, "gen"),
        (False, "new_frame"),
        (False, "recompute_fn"),
        (False, "_checkpoint_impl"),
        (True, "ctx"),
        (True, "run_function"),
    ],
)
def test_a_checkpoint_raises_if_torch_renames_what_leads_to_its_holder(monkeypatch, reentrant, name):
    source, count = re.subn(rf"\b{name}\b", "renamed", inspect.getsource(torch.utils.checkpoint))
    if not count:
        pytest.skip(f"this torch has no {name}")
    changed = types.ModuleType("changed_checkpoint")
    monkeypatch.setitem(sys.modules, changed.__name__, changed)
    exec(source, vars(changed))
    monkeypatch.setattr(torch.utils, "checkpoint", changed)
    probe = Probe(search=runpy.run_path(internals.__file__)["running_checkpoints"])
    probe(leaf())
    with pytest.raises(QuantizationError, match="can't follow the checkpoints"):
        changed.checkpoint(probe, leaf(), use_reentrant=reentrant)


def test_functorchs_transforms_and_their_tensors_are_noticed():
    found = []

    def note(x):
        found.append((internals.in_functorch_transform(), internals.is_functorch_wrapped(x)))
        return x.sum()

    for function in (note, torch.vmap(note), torch.func.grad(note)):
        function(torch.ones(3))
    assert found == [(False, False), (True, True), (True, True)]


def test_a_functionalized_tensor_is_noticed():
    found = []
    torch.func.functionalize(lambda x: found.append(internals.is_functionalized(x)) or x)(torch.ones(3))
    assert found == [True]
    assert not internals.is_functionalized(torch.ones(3))


def test_a_write_through_a_view_raises_the_version():
    x = torch.ones(3)
    before = internals.version(x)
    x[1:].add_(1)
    assert internals.version(x) == before + 1


def test_a_view_knows_its_base():
    x = torch.ones(4)
    assert internals.base(x) is None
    assert internals.base(x[1:][1:]) is x


def test_tensors_that_share_memory_share_a_storage_id():
    x, other = torch.ones(4), torch.ones(4)
    assert internals.storage_id(x) == internals.storage_id(x.detach()[1:]) != internals.storage_id(other)


@pytest.mark.parametrize("alias", [torch.Tensor.detach, torch.Tensor.numpy, lambda x: x[1:], lambda x: x.data])
def test_a_tensor_owns_its_storage_while_it_has_no_alias(alias):
    x = torch.ones(4)
    assert internals.owns_storage(x)
    other = alias(x)
    assert not internals.owns_storage(x)
    assert internals.storage_users(x.untyped_storage()) == 2
    del other
    assert internals.owns_storage(x)
    assert not internals.owns_storage(torch.ones(4)[:])


def test_a_holder_in_cpp_counts_as_a_user_of_a_tensor():
    x, holder = torch.ones(3), leaf()
    before = internals.tensor_users(x)
    holder.grad = x
    assert internals.tensor_users(x) == before + 1


def test_many_tensors_are_copied_at_once():
    targets = torch.zeros(2), torch.zeros(())
    internals.copy_each(targets, (torch.ones(2), torch.tensor(3.0)))
    assert [target.tolist() for target in targets] == [[1, 1], 3]


def test_a_ranks_window_on_an_uneven_dtensor():
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
    try:
        mesh = init_device_mesh("cpu", (2,))
        x = DTensor.from_local(torch.ones(2, 4), mesh, [Shard(0)], shape=torch.Size((5, 4)), stride=(4, 1))
        assert tuple(map(tuple, internals.local_window(x))) == ((2, 4), (3, 0))
    finally:
        dist.destroy_process_group()


def test_trees_are_taken_apart_and_put_together():
    tree = {"a": (1, [2.0]), "b": 3}
    leaves, structure = internals.tree_flatten(tree)
    assert leaves == internals.tree_leaves(tree) == [1, 2.0, 3]
    assert internals.tree_unflatten(leaves, structure) == tree
    assert internals.tree_map_only(int, str, tree) == {"a": ("1", [2.0]), "b": "3"}


def test_every_batch_norm_and_no_other_norm_is_a_batch_norm():
    for kind in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm):
        assert issubclass(kind, internals.BatchNorm)
    assert not issubclass(nn.InstanceNorm2d, internals.BatchNorm)


def test_an_edit_to_the_children_takes_effect():
    model = nn.Sequential(nn.Identity())
    internals.children(model)["0"] = nn.ReLU()
    assert model(torch.tensor(-1.0)) == 0


def test_an_edit_to_the_tensor_tables_takes_effect():
    norm, weight, mean = nn.BatchNorm1d(2), torch.ones(2), torch.ones(2)
    parameters, buffers = internals.tensor_tables(norm)
    parameters["weight"], buffers["running_mean"] = weight, mean
    assert norm.weight is weight and norm.running_mean is mean


def test_forward_hooks_are_noticed():
    module = nn.Identity()
    with module.register_forward_hook(print):
        assert internals.has_forward_hooks(module)
    assert not internals.has_forward_hooks(module)


def test_each_kind_of_hook_is_in_a_table_that_can_remove_it():
    module, calls = nn.Identity(), []
    kinds = ["forward", "forward_pre", "state_dict_pre", "state_dict_post", "load_state_dict_pre"]
    for kind in [*kinds, "load_state_dict_post"]:
        getattr(module, f"register_{kind}_hook")(lambda *args: calls.append(args))
    for table in internals.hook_tables(module):
        assert len(table) == 1
        table.clear()
    module(module.load_state_dict(module.state_dict()))
    assert not calls


def test_only_unwanted_hooks_are_removed():
    module, calls = nn.Identity(), []
    wanted, unwanted = (lambda *args: calls.append("wanted")), (lambda *args: calls.append("unwanted"))
    for hook in (wanted, unwanted):
        module.register_forward_hook(partial(hook))
        module.register_load_state_dict_pre_hook(hook)
    internals.remove_hooks(module, lambda hook: hook is unwanted)
    module(module.load_state_dict({}))
    assert calls == ["wanted", "wanted"]


def test_a_hook_edits_a_state_dict_before_it_is_loaded():
    model = nn.Sequential(nn.PReLU())
    internals.before_load_state_dict(model[0], lambda state, prefix, *_: state.update({f"{prefix}weight": leaf()[:1]}))
    model.load_state_dict({})
    assert model[0].weight == 1


def test_a_subclass_hears_of_a_state_dict_that_its_parent_loads():
    class Listening(nn.Module):
        def _load_from_state_dict(self, *args, **kwargs):
            self.loaded = True

    model = nn.Sequential(Listening())
    model.load_state_dict({})
    assert model[0].loaded


def test_a_convolution_runs_with_other_tensors_and_its_own_padding():
    conv, x = nn.Conv2d(2, 3, 3, padding=(1, 2), padding_mode="reflect"), torch.randn(1, 2, 5, 5)
    weight, bias = torch.randn(3, 2, 3, 3), torch.randn(3)
    assert list(internals.explicit_padding(conv)) == [2, 2, 1, 1]
    expected = F.conv2d(F.pad(x, [2, 2, 1, 1], "reflect"), weight, bias)
    assert torch.equal(internals.convolve(conv, x, weight, bias), expected)


@needs_integer_kernels
@pytest.mark.parametrize("convolution", [None, ((1,), (1,), (1,), 1)], ids=["linear", "convolution"])
def test_onednn_multiplies_codes_and_scales_each_output(convolution):
    x, steps, bias = torch.randint(256, (2, 8, 8), dtype=torch.uint8), torch.rand(4), torch.randn(4)
    codes = torch.randint(-64, 64, (4, 8, 3) if convolution else (4, 8), dtype=torch.int8)
    packed = internals.onednn_pack(codes, x.shape, 5, convolution)
    operands = x.float() - 5, (codes.movedim(0, -1) * steps).movedim(-1, 0), bias
    wanted = F.conv1d(*operands, *convolution) if convolution else F.linear(*operands)
    found = internals.onednn_product(x, 5, packed, steps, bias, convolution)
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-2)


def test_int8_matrices_multiply_into_int32():
    a, b = torch.randint(-64, 64, (2, 24, 24), dtype=torch.int8)
    assert internals.integer_matmul(a, b.T).equal(a.int() @ b.int().T)


def test_a_recurrent_layer_lets_go_of_a_weight_that_was_replaced():
    layer = nn.GRU(2, 2)
    weight = internals.tensor_tables(layer)[0]["weight_ih_l0"] = nn.Parameter(torch.zeros(6, 2))
    internals.refresh_recurrent(layer)
    assert layer._flat_weights[0] is weight


def test_a_compiled_module_is_noticed_and_has_one_child():
    module = nn.Linear(2, 2)
    compiled = torch.compile(module, backend="eager")
    assert internals.is_compiled(compiled) and not internals.is_compiled(module)
    assert list(compiled.children()) == [module]


def test_a_mode_sees_the_ops_of_open_attention():
    layer, x, padding = nn.MultiheadAttention(4, 2), torch.randn(3, 1, 4), torch.tensor([[False, False, True]])
    inner = layer.in_proj_weight, layer.in_proj_bias, None, None, False, 0.0
    args = (x, x, x, 4, 2, *inner, layer.out_proj.weight, layer.out_proj.bias)
    with Recording() as mode:
        found = internals.traceable_attention(*args, key_padding_mask=padding)
    assert mode.calls.count(F.linear) == 2
    torch.testing.assert_close(found, layer(x, x, x, key_padding_mask=padding))
    with pytest.raises((AssertionError, RuntimeError), match="key_padd"):
        internals.traceable_attention(*args, key_padding_mask=padding[:, :2])


def test_function_modes_are_listed_from_the_outermost():
    with Recording() as outer, Recording() as inner:
        assert internals.function_modes() == [outer, inner]
    assert internals.function_modes() == []


def test_dispatch_modes_are_counted():
    with FlopCounterMode(display=False):
        assert internals.dispatch_mode_count() == 1
    assert internals.dispatch_mode_count() == 0


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_jit_tracing_is_noticed():
    assert not internals.is_jit_tracing()
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no jit.trace")
    traced = torch.jit.trace(lambda x: x + int(internals.is_jit_tracing()), torch.zeros(()), check_trace=False)
    assert traced(torch.zeros(())) == 1


def test_export_is_told_from_compile():
    module, x = Lambda(lambda x: x + 1 if internals.is_exporting() else x - 1), torch.zeros(())
    assert torch.export.export(module, (x,)).module()(x) == 1
    assert module(x) == torch.compile(module, backend="eager", fullgraph=True)(x) == -1


def test_a_constant_result_is_computed_once_and_not_traced():
    calls = []

    @internals.constant_result
    def amount():
        calls.append(torch.compiler.is_dynamo_compiling())
        return 2

    compiled = torch.compile(lambda x: x + amount(), backend="eager", fullgraph=True)
    assert compiled(torch.zeros(())) == compiled(torch.zeros(())) == 2
    assert calls == [False]


@pytest.mark.parametrize("assumed", [False, True])
def test_export_takes_a_branch_on_an_assumed_size(assumed):
    def forward(x):
        count = x.nonzero().shape[0]
        if assumed:
            internals.assume(count > 1)
        return x + 1 if count > 1 else x

    with contextlib.nullcontext() if assumed else pytest.raises(RuntimeError, match="data-dependent"):
        torch.export.export(Lambda(forward), (torch.ones(3),))


def test_a_trace_tells_what_it_assumed_of_a_size():
    model = Lambda(lambda x: x + 1 if x.shape[0] % 3 == 2 and x.shape[0] // 2 < 50 else x)
    program = torch.export.export(model, (torch.ones(5),), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    size = next(iter(program.graph.nodes)).meta["val"].shape[0]
    name, guards = str(internals.size_formula(size)), list(map(internals.size_function, internals.size_guards(size)))
    assert [all(holds({name: n}) for holds in guards) for n in (5, 6, 98, 101)] == [True, False, True, False]


@pytest.mark.skipif(sys.platform != "linux", reason="only PyTorch's Linux builds use GNU OpenMP")
def test_pytorchs_openmp_team_runs_a_function_on_each_thread(threads):
    threads(2)
    calls = []
    callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(calls.append)
    internals.openmp_parallel()(callback, 7)
    assert calls == [7, 7]


@pytest.mark.parametrize(
    ("platform", "library", "symbol"),
    [
        ("win32", "libiomp5md.dll", "_vcomp_fork"),
        ("win32", "vcomp140.dll", "_vcomp_fork"),
        ("darwin", "libomp.dylib", "GOMP_parallel"),
    ],
)
def test_openmp_is_found_on_other_systems(platform, library, symbol, monkeypatch):
    calls, present = [], [library]

    def load(path):
        if Path(path).name not in present:
            raise OSError(path)
        return types.SimpleNamespace(**{symbol: lambda *arguments: calls.append(arguments)})

    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        patch.setattr(ctypes, "CDLL", load)
        internals.openmp_parallel()("loop", "job")
        present.clear()
        assert internals.openmp_parallel() is None
    assert calls == [(1, 1, "loop", "job") if platform == "win32" else ("loop", "job", torch.get_num_threads(), 0)]


def precisions():
    backends, found = torch.backends, []
    for older in (torch.get_float32_matmul_precision, lambda: backends.cudnn.allow_tf32):
        try:
            found.append(older())
        except RuntimeError:
            found.append("mixed")
    parts = (backends, backends.cudnn, backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)
    return found + [part.fp32_precision for part in (*parts, backends.mkldnn.matmul, backends.mkldnn.conv)]


@pytest.mark.parametrize(
    "setting",
    [
        "",
        "cuda.matmul.allow_tf32 = True",
        "cudnn.allow_tf32 = False",
        "torch.set_float32_matmul_precision('medium')",
        "torch.set_float32_matmul_precision('medium'); cuda.matmul.allow_tf32 = False",
        "cuda.matmul.fp32_precision = 'tf32'",
        "cudnn.conv.fp32_precision = 'ieee'",
        "cudnn.fp32_precision = 'tf32'",
        "torch.backends.fp32_precision = 'tf32'",
        "torch.backends.fp32_precision = 'ieee'",
    ],
)
def test_full_precision_holds_for_both_kinds_of_setting_and_restores_them(setting):
    backends, start = torch.backends, precisions()
    with internals.full_precision():  # This one undoes the test's own setting.
        backends.cudnn.allow_tf32, backends.cuda.matmul.fp32_precision = True, "none"
        exec(setting, {"torch": torch, "cuda": backends.cuda, "cudnn": backends.cudnn})
        before = precisions()
        with pytest.raises(KeyError), internals.full_precision():
            assert precisions()[:2] == ["highest", False] and not backends.cuda.matmul.allow_tf32
            assert set(precisions()[2:]) <= {"ieee", "none"}
            raise KeyError
        assert precisions() == before
        if setting.startswith("torch.backends"):  # What followed its family's setting still does.
            backends.fp32_precision = "none"
            assert backends.cuda.matmul.fp32_precision == "none"
    assert precisions() == start


def test_forward_mode_counts_as_a_transform():
    with torch.autograd.forward_ad.dual_level():
        assert internals.in_transform()
    assert not internals.in_transform()


def test_batched_gradients_have_no_storage():
    x, found = torch.ones(2, requires_grad=True), []
    (y := 2 * x).register_hook(lambda g: found.append(internals.has_storage(g)))
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    assert found == [False] and internals.has_storage(x)


def test_a_graph_break_in_a_whole_graph_is_a_compile_error():
    with pytest.raises(internals.compile_error()):
        torch.compile(lambda x: torch.compiler.disable(same)(x), fullgraph=True, backend="eager")(torch.ones(1))


def test_a_placeholder_is_seen_by_function_modes_and_refused_by_every_op():
    class Answering(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return "seen"

    with Answering():
        x = internals.Placeholder()
        assert (x.shape, x + 1) == ("seen", "seen")
    with pytest.raises(NotImplementedError, match="placeholder"):
        x + 1


def test_the_onnx_exporter_keeps_its_table_and_still_promotes_types():
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    class Mixed(nn.Module):
        def forward(self, x, counts):
            return (x.t() * counts.t()).t()

    with internals.onnx_exporter_without_rework():
        model = torch.onnx.export(
            Mixed(), (torch.ones(2, 3), torch.ones(2, 3).long()), dynamo=True, verbose=False
        ).model
        assert ONNXRegistry().from_torchlib(opset_version=21) is ONNXRegistry().from_torchlib(opset_version=21)
    assert "Cast" in [node.op_type for node in model.graph]
