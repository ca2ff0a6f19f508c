"""torch.compile: one graph for all sizes, and randomness that survives its optimizations."""

import pytest
import torch
from torch._dynamo.testing import CompileCounter, CompileCounterWithBackend
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from tests.pipelines.cases import KeyedAndKeyless, Program, make_inputs, samplers_for, without_key
from tests.pipelines.support import (
    assert_fresh_draws,
    assert_match,
    flat,
    loss_of,
    with_gradients,
)
from tests.support import assert_same
from torchmx import (
    AliasSampler,
    HashTable,
    TensorInitializer,
    random,
    sample_categorical,
    sample_multinomial,
    sample_poisson,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fresh_compiler")]


# Counting compilations would not do: dynamo starts one over when it makes a float a constant.
@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_inductor_graph_equals_eager_at_every_size(real_device):
    eager = KeyedAndKeyless("compile", real_device)
    program = KeyedAndKeyless("compile", real_device)
    compiled = torch.compile(program, fullgraph=True, dynamic=True)
    for rows, columns in [(5, 7), (12, 6), (40, 33)]:
        inputs = with_gradients(make_inputs(real_device, rows, columns, seed=rows))
        (results, draws), (expected, _) = compiled(inputs), eager(inputs)
        assert_match(results, expected)
        assert_fresh_draws(draws, compiled(inputs)[1], expected)
        floats = [tensor for tensor in tree_leaves(inputs) if tensor.requires_grad]
        gradients = [torch.autograd.grad(loss_of(x), floats) for x in (results, expected)]
        torch.testing.assert_close(*gradients)


def test_sizes_that_depend_on_values(real_device):
    def select_and_run(program, inputs):
        rows = (inputs["ids"][:, 0] % 2).nonzero().flatten()
        torch._check(rows.shape[0] > 0)
        return program({name: x if name == "key" else x[rows] for name, x in inputs.items()})

    inputs = make_inputs(real_device, 12)
    compiled = torch.compile(select_and_run, fullgraph=True, backend="aot_eager")
    results, _ = compiled(KeyedAndKeyless("compile", real_device), inputs)
    assert_match(results, select_and_run(KeyedAndKeyless("compile", real_device), inputs)[0])


def test_two_equal_calls_in_a_training_graph_draw_apart(real_device):
    # The pass that would merge them runs before inductor, and only if the draws are not outputs.
    program = Program(samplers_for("compile"), real_device)

    @torch.compile(fullgraph=True, backend="aot_eager_decomp_partition")
    def differences(inputs):
        first, second = program(inputs), program(inputs)
        return {
            name: (flat(first[name]) - flat(second[name])) * inputs["rates"].sum() for name in first
        }

    results = differences(without_key(with_gradients(make_inputs(real_device))))
    assert [name for name, difference in results.items() if not difference.any()] == []


@pytest.mark.parametrize(("keyed", "budget"), [(False, 1.0), (True, 1.0), (True, 0.0)])
def test_a_compiled_backward_pass_recomputes_the_same_draws(keyed, budget, real_device):
    # A key passed in is the manual's way out for activation_memory_budget < 1.
    names = samplers_for("checkpoint")
    if torch.__version__ < "2.13":  # It refuses a side effect in a checkpoint, even one undone.
        names.remove("legacy_scope")
    program, inputs = Program(names, real_device), make_inputs(real_device)
    inputs = inputs if keyed else without_key(inputs)
    scale = torch.ones_like(flat(program(inputs)), requires_grad=True)

    def scaled(x):
        return x * flat(program(inputs))

    @torch.compile(fullgraph=True, backend="aot_eager_decomp_partition")
    def step(x):
        return checkpoint(scaled, x, use_reentrant=False) if budget == 1 else scaled(x)

    with torch._functorch.config.patch(activation_memory_budget=budget):
        forward = step(scale)
        forward.sum().backward()
    assert_same(scale.grad, forward)


def test_a_new_step_number_or_seed_does_not_recompile(real_device):
    def draw(lam, seed, step):
        return sample_poisson(lam, key=random.fold_in(random.key(seed, lam.device), step))

    lam, counter = (
        torch.full((9,), 100.0, device=real_device),
        CompileCounterWithBackend("inductor"),
    )
    compiled = torch.compile(draw, fullgraph=True, dynamic=True, backend=counter)
    for seed, step in [(12, 3), (13, 4), (2**40, 2**50 + 1)]:
        assert_same(compiled(lam, seed, step), draw(lam, seed, step))
    assert counter.frame_count == 1
    if torch.__version__ >= "2.13":  # Before it, inductor takes no argument past int64.
        assert_same(compiled(lam, 2**64 - 5, 2**63), draw(lam, 2**64 - 5, 2**63))


def test_a_step_in_a_tensor_gives_one_graph_with_no_int_among_its_inputs(real_device):
    """`reduce-overhead` records a CUDA graph for each value of an int input."""

    def draw(lam, key, step):
        return sample_poisson(lam, key=random.fold_in(key, step))

    def backend(graph, inputs):
        kinds.append({type(x) for x in inputs})
        return graph

    kinds, compiled = [], torch.compile(draw, fullgraph=True, backend=backend)
    lam, key = torch.full((9,), 100.0, device=real_device), random.key(1, real_device)
    for step in torch.arange(4, device=real_device):
        assert_same(compiled(lam, key, step), draw(lam, key, int(step)))
    assert kinds == [{torch.Tensor}]


def test_out_is_filled_by_a_compiled_graph(real_device):
    def draw(probs, key, samples, logs):
        sample_multinomial(probs, get_prob=True, key=key, out=(samples, logs))

    inputs = make_inputs(real_device)
    expected = sample_multinomial(inputs["probs"], get_prob=True, key=inputs["key"])
    outs = tuple(torch.full_like(tensor, 99) for tensor in expected)
    torch.compile(draw, fullgraph=True, backend="aot_eager")(inputs["probs"], inputs["key"], *outs)
    torch.testing.assert_close(outs, expected)


@pytest.mark.parametrize("get_prob", [False, True])
def test_a_graph_for_any_size_still_refuses_a_dtype_too_narrow(get_prob, real_device):
    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def draw(weights):
        return sample_multinomial(weights.softmax(0), (), get_prob, "int8")

    draw(torch.ones(100, device=real_device))
    with pytest.raises(ValueError, match="holds indices up to 127, but data has 200 categories"):
        draw(torch.ones(200, device=real_device))


def test_a_compiled_draw_takes_its_whole_key_from_torchs_generator(real_device):
    # Inductor's own random numbers come from a 32-bit seed, so keys would repeat.
    lam = torch.full((50,), 100.0, device=real_device)
    torch.manual_seed(3)
    compiled = torch.compile(lambda x: sample_poisson(x), fullgraph=True)(lam)
    torch.manual_seed(3)
    assert_same(compiled, sample_poisson(lam))


@pytest.mark.parametrize("sampler", ["poisson", "alias"])
def test_a_generator_breaks_the_graph_with_a_hint_and_gives_eagers_draws(sampler):
    lam, generator = torch.full((50,), 100.0), torch.Generator()
    alias = AliasSampler(lam)

    def draw(x):
        if sampler == "alias":
            return alias.sample((50,), generator=generator) + x
        return sample_poisson(x + 1, generator=generator) * 2

    with pytest.raises(RuntimeError, match="Pass key="):
        torch.compile(draw, fullgraph=True, backend="aot_eager")(lam)
    generator.manual_seed(3)
    compiled = torch.compile(draw, backend="aot_eager")(lam)
    generator.manual_seed(3)
    assert_same(compiled, draw(lam))


def test_bad_input_is_reported_from_a_compiled_graph(real_device):
    with pytest.raises(ValueError, match=r"lam\[1\] is -2"):
        torch.compile(lambda x: sample_poisson(x - 2), fullgraph=True)(
            torch.tensor([3.0, 0], device=real_device)
        )


def test_loading_tables_of_other_sizes_does_not_recompile(real_device):
    table = HashTable(TensorInitializer([1, 2], torch.ones(2, 2)), 0).to(real_device)
    counter = CompileCounter()
    compiled = torch.compile(table, fullgraph=True, backend=counter)
    for size in range(10, 130, 10):
        values = torch.rand(size, 2)
        table.load_state_dict(HashTable(TensorInitializer(range(size), values), 0).state_dict())
        assert_same(compiled(torch.arange(10, device=real_device)), values[:10])
    assert counter.frame_count == 1


def test_new_sampling_settings_do_not_keep_recompiling(real_device):
    def draw(logits, key, temperature, top_k):
        return sample_categorical(logits, 9, temperature=temperature, top_k=top_k, key=key)

    compiled = torch.compile(draw, fullgraph=True, dynamic=True, backend="aot_eager")
    logits, key = torch.randn(4, 99, device=real_device), random.key(1, real_device)
    with torch._dynamo.config.patch(recompile_limit=2):
        for settings in [(0.7, 5), (0.9, 7), (1.3, 50), (2.1, 3)]:
            assert torch.equal(compiled(logits, key, *settings), draw(logits, key, *settings))
