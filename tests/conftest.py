import contextlib
import os
import random
import secrets
import tempfile

import hypothesis
import pytest
import torch

from tests.cuda.ptx import build
from tests.cuda.ptx import device as ptx
from torchmx._backend import cpu
from torchmx._backend.devices import cpu_tensors_on

# "cpu" is the SIMD path in use. The others, like "ptx", stand in for it.
OTHER_PATHS = [simd for simd in cpu.AVAILABLE if simd != cpu.SIMD]
DEVICES = ["cpu", *OTHER_PATHS, "ptx", "cuda"]
SANITIZED = os.environ.get("TORCHMX_SANITIZE") == "1"

# Inductor's disk cache does not notice that a composite op has changed.
_inductor_cache = tempfile.TemporaryDirectory()
os.environ["TORCHINDUCTOR_CACHE_DIR"] = _inductor_cache.name

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--device", action="append", choices=DEVICES, help="default: cpu and cuda")
    parser.addoption("--all", action="store_true", help="every device, and the tests marked slow")
    parser.addoption("--architecture", default=ptx.architecture, help="of the ptx device")
    parser.addoption("--long", action="store_true", help="run the tests marked long as well")
    parser.addoption("--fuzz", type=int, metavar="N", help="fuzz N times as long, with new seeds")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    """Long tests need all the memory, and a worker's output cannot be shown."""
    return 0 if config.option.long or config.option.capture == "no" else min(os.cpu_count(), 4)


def pytest_configure(config):
    ptx.architecture = config.getoption("architecture")
    lacking = {}
    if build.compiler() is None:
        lacking["ptx"] = "nvcc is neither in $CUDA_HOME/bin nor on PATH"
    if not torch.cuda.is_available():
        lacking["cuda"] = "torch finds no GPU"
    usual = DEVICES if config.option.all else ["cpu", "cuda"]
    config.option.device = config.option.device or [x for x in usual if x not in lacking]
    for name in lacking.keys() & config.option.device:
        raise pytest.UsageError(f"--device {name} was asked for, but {lacking[name]}.")


def pytest_report_header(config):
    return f"devices: {', '.join(config.option.device)}"


@pytest.hookimpl(tryfirst=True)  # Before -m chooses.
def pytest_collection_modifyitems(config, items):
    for item in items:
        if {"device", "real_device", "gpu"} & set(getattr(item, "fixturenames", ())):
            item.add_marker("device")
        if item.get_closest_marker("long") and config.option.long:
            item.add_marker(pytest.mark.timeout(4 * 3600))
    if "ptx" not in config.option.device:
        items[:] = [item for item in items if not item.get_closest_marker("ptx")]


def pytest_runtest_setup(item):
    if item.get_closest_marker("long") and not item.config.getoption("long"):
        pytest.skip("needs --long")
    if any(map(item.get_closest_marker, ["slow", "packaging"])) and not item.config.option.all:
        pytest.skip("needs --all")
    if SANITIZED and any(map(item.get_closest_marker, ["memory", "packaging"])):
        pytest.skip("not under the sanitizers")


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    torch.manual_seed(0)
    # Tables take 64-bit seeds from the system.
    seeds, system = random.Random(0), secrets.randbits
    monkeypatch.setattr(
        secrets, "randbits", lambda n: seeds.getrandbits(n) if n == 64 else system(n)
    )


def pytest_generate_tests(metafunc):
    chosen = metafunc.config.option.device
    offered = {"device": DEVICES, "real_device": ["cpu", "cuda"], "gpu": ["ptx", "cuda"]}
    for fixture in sorted(offered.keys() & metafunc.fixturenames):
        metafunc.parametrize(fixture, [x for x in chosen if x in offered[fixture]], indirect=True)


@pytest.fixture
def device(request):
    """The CPU on each SIMD path, the CUDA kernels' PTX run on CPU tensors, and a GPU."""
    if request.param == "ptx":
        with ptx.on_ptx():
            yield torch.device("cpu")
    elif request.param in OTHER_PATHS:
        with cpu_tensors_on(cpu.Cpu(request.param)):
            yield torch.device("cpu")
    else:
        yield torch.device(request.param)


@pytest.fixture
def real_device(request):
    """For tests that are too large for the PTX runner, or that no kernel could fail."""
    return torch.device(request.param)


@pytest.fixture
def on_device(device):
    """Makes new tensors there. On the CPU it sets no default device, since calls would notice."""
    with device if device.type == "cuda" else contextlib.nullcontext():
        yield


@pytest.fixture
def gpu(request):
    """Calls a function of a device on a GPU, or on the PTX runner."""

    def call(function):
        if request.param == "cuda":
            return function("cuda")
        with ptx.on_ptx():
            return function("cpu")

    return call


@pytest.fixture
def fuzzing(request):
    """Gives the Hypothesis settings for a number of examples, which `--fuzz` multiplies."""
    factor = request.config.getoption("fuzz")
    return lambda examples: hypothesis.settings(
        max_examples=examples * (factor or 1), derandomize=not factor, print_blob=bool(factor)
    )


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()
