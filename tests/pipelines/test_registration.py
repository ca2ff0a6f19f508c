"""Every op is in the matrix, passes opcheck, and still opens stored programs."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.pipelines.cases import CASES, Program, make_inputs, names_for, ops
from tests.pipelines.support import with_gradients
from tests.support import DATA, op_named

OP_NAMES = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("torchmx::")}
SCHEMAS = [torch._C.parse_schema(line) for line in (DATA / "schemas.txt").read_text().splitlines()]


def name_of(schema):
    return f"{schema.name}.{schema.overload_name}".rstrip(".")


def calls_of(program, inputs):
    """(op, args, kwargs) for the public ops that a program calls, and for the kernels beneath."""
    calls = []

    def record(self, function, types, args=(), kwargs=None):
        op = getattr(function, "default", function)
        if getattr(op, "namespace", None) == "torchmx":
            if op.name().endswith(("_gradient", "_slope", "_slopes")):  # These have no derivative.
                args = tree_map_only(torch.Tensor, torch.Tensor.detach, args)
            calls.append((op, args, kwargs or {}))
        return function(*args, **kwargs or {})

    class Public(TorchFunctionMode):
        __torch_function__ = record

    class Kernels(TorchDispatchMode):
        __torch_dispatch__ = record

    for mode in (Public, Kernels):
        with mode():
            results = [x for x in tree_leaves(program(inputs)) if x.requires_grad]
            if results and mode is Kernels:
                torch.autograd.backward(results, [torch.ones_like(x) for x in results], True)
    return calls


def test_every_op_is_in_the_matrix():
    calls = calls_of(Program(list(CASES), "cpu"), with_gradients(make_inputs("cpu")))
    called = {op.name() for op, _, _ in calls}
    assert called == OP_NAMES, "add a line to CASES in tests/pipelines/cases.py"


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("name", names_for("opcheck"))
def test_opcheck(name, real_device):
    inputs = with_gradients(make_inputs(real_device))
    program = Program([name], real_device)  # A handle works only while its table lives.
    calls = {op: call for op, *call in calls_of(program, inputs)}
    assert calls
    for op, (args, kwargs) in calls.items():
        checks = ["test_schema", "test_autograd_registration", "test_faketensor"]
        results = [x for x in tree_leaves(op(*args, **kwargs)) if x is not None]
        # opcheck itself crashes on an integer result beside one that needs a gradient.
        crashes = any(x.requires_grad for x in results) and not results[0].is_floating_point()
        layout_varies = op is ops.hash_table_build.default and real_device.type == "cuda"
        if not crashes and not layout_varies:
            checks.append("test_aot_dispatch_dynamic")
        report = torch.library.opcheck(op, args, kwargs, test_utils=checks)
        assert report == dict.fromkeys(checks, "SUCCESS")


def test_every_schema_is_on_record():
    assert set(map(name_of, SCHEMAS)) == OP_NAMES, "add it to tests/data/schemas.txt"


@pytest.mark.parametrize("recorded", SCHEMAS, ids=name_of)
def test_a_schema_still_takes_the_calls_in_stored_programs(recorded):
    current = op_named(name_of(recorded))._schema
    assert current.is_backward_compatible_with(recorded)
    # A stored call leaves out the arguments that had their defaults.
    defaults = {argument.name: argument.default_value for argument in current.arguments}
    had_defaults = [old for old in recorded.arguments if old.has_default_value()]
    assert all(defaults[old.name] == old.default_value for old in had_defaults)


def test_every_op_says_that_it_compiles_and_whether_it_may_draw_a_key():
    for name in OP_NAMES:
        op = op_named(name)
        draws = any(argument.name == "generator" for argument in op._schema.arguments)
        assert torch.Tag.pt2_compliant_tag in op.tags
        assert (torch.Tag.nondeterministic_seeded in op.tags) == draws
