import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.utils.checkpoint import checkpoint

import torchmx
from tests.support import assert_same
from torchmx import NumpyScope, sample_multinomial

is_numpy = NumpyScope.isNumpyShape


@pytest.fixture(autouse=True)
def numpy_mode_afterwards():
    yield
    NumpyScope.setNumpyShape(True)


def in_new_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def test_the_setter_returns_the_previous_mode():
    assert [NumpyScope.setNumpyShape(flag) for flag in (False, False, True)] == [True, False, False]
    assert is_numpy()


def test_a_scope_acts_only_while_entered():
    scope = NumpyScope.disableNumpyShape()
    assert is_numpy()
    assert scope.withScope(is_numpy) is False
    assert scope.withScope(lambda: NumpyScope.enableNumpyShape().withScope(is_numpy)) is True
    scope.isCompatible = True
    assert scope.withScope(is_numpy) is True
    assert repr(scope) == "NumpyScope(isCompatible=True)"


def test_one_scope_nests_in_itself():
    with NumpyScope.disableNumpyShape() as scope:
        with scope:
            assert not is_numpy()
        assert not is_numpy()
    assert is_numpy()


def test_a_scope_undoes_a_setter_called_inside_it():
    with NumpyScope.enableNumpyShape():
        NumpyScope.setNumpyShape(False)
    assert is_numpy()


def test_a_recursive_decorated_function_that_raises_restores_the_mode():
    @NumpyScope.disableNumpyShape()
    def descend(depth):
        if depth == 0:
            raise LookupError(is_numpy())
        descend(depth - 1)

    with pytest.raises(LookupError, match="False"):
        descend(3)
    assert is_numpy()
    assert descend.__name__ == "descend"


def test_threads_have_their_own_modes_even_in_one_scope():
    scope, entered, left = NumpyScope.disableNumpyShape(), threading.Event(), threading.Event()

    def other():
        at_start = is_numpy()
        with scope:
            entered.set()
            assert left.wait(60)
        return at_start, is_numpy()

    NumpyScope.setNumpyShape(False)
    with ThreadPoolExecutor(1) as pool:
        with scope:
            modes = pool.submit(other)
            assert entered.wait(60)
        left.set()
        assert modes.result() == (True, True)
    assert not is_numpy()


def test_bad_arguments_are_refused_and_change_nothing():
    with pytest.raises(TypeError, match="setNumpyShape: flag must be True or False, but is 'no'"):
        NumpyScope.setNumpyShape("no")
    with pytest.raises(TypeError, match="isCompatible must be True or False, but is None"):
        NumpyScope(None)
    with pytest.raises(TypeError, match="body must be a function, but has type Tensor"):
        NumpyScope(False).withScope(torch.ones(1))
    assert is_numpy() is True


@pytest.mark.parametrize("shape", [(), (0, 3)])
@pytest.mark.parametrize(
    ("name", "argument"),
    [
        ("sample_poisson", "lam"),
        ("sample_multinomial", "data"),
        ("shape_array", "data"),
        ("size_array", "data"),
        ("reshape_like", "lhs"),
        ("reshape_like", "rhs"),
    ],
)
def test_the_legacy_mode_refuses_scalars_and_empty_tensors(name, argument, shape, device):
    arguments = {"lhs": torch.ones(1), "rhs": torch.ones(1)} if name == "reshape_like" else {}
    arguments[argument] = torch.ones(shape, device=device)
    message = f"{name}: {argument} has shape .*NumpyScope"
    with NumpyScope.disableNumpyShape(), pytest.raises(ValueError, match=message):
        getattr(torchmx, name)(**arguments)


def test_the_legacy_mode_gives_the_same_draw_in_shape_1(device):
    p, key = torch.rand(1000, device=device).softmax(0), torchmx.random.key(4, device)
    sample, log = sample_multinomial(p, get_prob=True, key=key)
    out = sample.new_empty(1)
    with NumpyScope.disableNumpyShape():
        assert_same(sample_multinomial(p, get_prob=True, key=key), (sample[None], log[None]))
        assert sample_multinomial(p, key=key, out=out) is out
    assert_same(out, sample[None])


def test_ops_ignore_the_mode(device):
    ops, one = torch.ops.torchmx, torch.ones((), device=device)
    with NumpyScope.disableNumpyShape():
        assert ops.sample_multinomial(one[None])[0].shape == ()
        assert ops.sample_poisson(one).shape == ops.reshape_like(one, one).shape == ()
        assert (ops.shape_array(one).tolist(), ops.size_array(one).tolist()) == ([], [1])


@pytest.mark.usefixtures("fresh_compiler")
class TestCompiled:
    weights = torch.ones(3)

    def test_a_graph_follows_the_mode_of_its_caller(self):
        counter = CompileCounter()
        draw = torch.compile(lambda x: sample_multinomial(x), fullgraph=True, backend=counter)
        for _ in range(2):
            assert draw(self.weights).shape == ()
            with NumpyScope.disableNumpyShape():
                assert draw(self.weights).shape == (1,)
                assert in_new_thread(draw, self.weights).shape == ()
            assert in_new_thread(NumpyScope(False)(draw), self.weights).shape == (1,)
        assert counter.frame_count == 2

    @pytest.mark.parametrize("outer", [True, False])
    def test_every_form_of_scope_traces(self, outer):
        legacy = NumpyScope.disableNumpyShape()
        decorated = legacy(sample_multinomial)

        @torch.compile(fullgraph=True, backend="eager")
        def draws(x):
            scope = NumpyScope.disableNumpyShape()
            with scope, scope:
                with NumpyScope.enableNumpyShape():
                    inner = sample_multinomial(x)
                nested = sample_multinomial(x)
            by_method = legacy.withScope(lambda: sample_multinomial(x))
            return inner, nested, by_method, decorated(x), sample_multinomial(x)

        with NumpyScope(outer):
            for _ in range(2):
                assert [x.dim() for x in draws(self.weights)] == [0, 1, 1, 1, int(not outer)]
                assert is_numpy() is outer
        assert is_numpy()

    def test_a_decorated_function_compiles(self):
        @torch.compile(fullgraph=True, backend="eager")
        @NumpyScope.disableNumpyShape()
        def draw(x):
            return sample_multinomial(x)

        assert draw(self.weights).shape == (1,)
        assert is_numpy()

    def test_the_setter_outlasts_the_call(self):
        @torch.compile(fullgraph=True, backend="eager")
        def switch(x):
            return NumpyScope.setNumpyShape(not is_numpy()), sample_multinomial(x)

        for before in (True, False, True):
            previous, sample = switch(self.weights)
            assert (previous, is_numpy(), sample.dim()) == (before, not before, int(before))
        assert in_new_thread(lambda: (switch(self.weights)[0], is_numpy())) == (True, False)
        assert not is_numpy()

    @pytest.mark.parametrize("made_outside", [None, NumpyScope(False)])
    def test_a_graph_break_inside_a_scope(self, made_outside):
        @torch.compile(backend="eager")
        def draws(x):
            with made_outside or NumpyScope.disableNumpyShape():
                first = sample_multinomial(x)
                torch._dynamo.graph_break()
                second = sample_multinomial(x)
            return first, second, sample_multinomial(x)

        for _ in range(2):
            assert [x.dim() for x in draws(self.weights)] == [1, 1, 0]
            assert is_numpy()

    def test_a_checkpoint_is_recomputed_in_the_scope_around_it(self):
        def total(x):
            return x.sin().sum() * sample_multinomial(x).dim()

        @torch.compile(fullgraph=True, backend="aot_eager")
        def step(x):
            with NumpyScope.disableNumpyShape():
                return checkpoint(total, x, use_reentrant=False)

        weights = self.weights.clone().requires_grad_()
        step(weights).backward()
        torch.testing.assert_close(weights.grad, self.weights.cos())

    def test_an_error_from_a_graph_restores_the_mode(self):
        @torch.compile(fullgraph=True, backend="eager")
        def draw(x):
            with NumpyScope.disableNumpyShape():
                return sample_multinomial(x)

        with pytest.raises(ValueError, match="not negative"):
            draw(-self.weights)
        assert is_numpy()
