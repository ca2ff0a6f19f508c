"""Exported and ahead-of-time compiled programs, run by a new process at other sizes."""

import shutil

import pytest
import torch
from torch.utils._pytree import tree_map

import torchmx
from tests.pipelines.cases import KeyedAndKeyless, make_inputs
from tests.pipelines.support import assert_fresh_draws, assert_match
from tests.support import ROOT, run_python

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fresh_compiler")]

RUN = """
import sys, torch, torchmx
program = {load}
inputs = torch.load("inputs.pt")
torch.save([program(inputs), program(inputs)], "results.pt")
"""


def export(device, strict):
    """Named dimensions make it an error for an op to narrow the range of a size."""
    example, other = make_inputs(device), make_inputs(device, 9, 11)

    def dims(a, b):
        sizes = enumerate(zip(a.shape, b.shape, strict=True))
        return {i: torch.export.Dim(f"size_{m}_{n}") for i, (m, n) in sizes if m != n}

    program, shapes = KeyedAndKeyless("export", device), tree_map(dims, example, other)
    return torch.export.export(program, (example,), dynamic_shapes=(shapes,), strict=strict)


def check(runs, inputs, device):
    (results, draws), (_, next_draws) = runs
    expected, _ = KeyedAndKeyless("export", device)(inputs)
    assert_match(results, expected)
    assert_fresh_draws(draws, next_draws, expected)


def check_in_a_new_process(load, folder, device):
    inputs = make_inputs(device, 12, 6, seed=1)
    torch.save(inputs, folder / "inputs.pt")
    run_python("-c", RUN.format(load=load), cwd=folder)
    check(torch.load(folder / "results.pt"), inputs, device)


def test_a_saved_program(real_device, tmp_path):
    torch.export.save(export(real_device, strict=False), tmp_path / "program.pt2")
    check_in_a_new_process("torch.export.load('program.pt2').module()", tmp_path, real_device)


def test_a_strict_program_decomposed_and_saved(real_device, tmp_path):
    torch.export.save(export(real_device, strict=True).run_decompositions(), tmp_path / "p.pt2")
    program, inputs = torch.export.load(tmp_path / "p.pt2").module(), make_inputs(real_device, 8, 4)
    check([program(inputs), program(inputs)], inputs, real_device)


def test_aot_inductor(real_device, tmp_path):
    exported = export(real_device, strict=False)
    torch._inductor.aoti_compile_and_package(exported, package_path=str(tmp_path / "program.pt2"))
    load = "torch._inductor.aoti_load_package('program.pt2')"
    check_in_a_new_process(load, tmp_path, real_device)


class FromBuffers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rates", torch.full((2, 50), 30.0))

    def forward(self):
        samplers = (torchmx.sample_poisson, torchmx.sample_multinomial, torchmx.sample_categorical)
        return [sample(self.rates, 20) for sample in samplers]


def test_constant_folding_leaves_a_draw_with_no_key_random():
    from torch._inductor.constant_folding import constant_fold

    program = torch.export.export(FromBuffers(), ()).module()
    constant_fold(program)
    assert not any(map(torch.equal, program(), program()))


COMPILE = """
import torch, torchmx
torch.compiler.config.cache_key_tag = "the user's own"
size = torch.compile(lambda x: torch.ops.torchmx.size_array(x), fullgraph=True)
print(int(size(torch.ones(3))), torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"])
"""


def test_inductors_disk_cache_misses_after_an_upgrade_and_only_then(tmp_path):
    shutil.copytree(ROOT / "torchmx", tmp_path / "torchmx")
    options = {"cwd": tmp_path, "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    assert [run_python("-c", COMPILE, **options).split() for _ in range(2)] == [
        ["3", "0"],
        ["3", "1"],
    ]
    source = tmp_path / "torchmx" / "_ops" / "shapes.py"
    source.write_text(source.read_text().replace("data.numel()", "data.numel() + 1"))
    (tmp_path / "torchmx" / "_version.py").write_text('__version__ = "99.0"')
    assert run_python("-c", COMPILE, **options).split() == ["4", "0"]
