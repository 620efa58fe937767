"""Runs tests on the GPU if there is one and on the CPU otherwise, many cases a torchrun launch.

A test marked ``@pytest.mark.ranks(2, 4)`` runs once for each world size, on every rank of a launch
that it shares with other tests of that size. On a GPU they must also have the same ``env`` and
``batch``, which defaults to the file's name. There it gets its parameters (which must pickle),
``device`` and ``world``, but no other fixture. ``@pytest.mark.gpu`` tests, and the sizes in
``gpu_only``, are deselected without a GPU; ``@pytest.mark.cpu`` tests with one.

``@pytest.mark.mps`` tests need a GPU and NVIDIA's MPS, under which their ranks run side by side,
once with each number of hardware ``queues``. Every other test on several ranks in
CONCURRENT_FOLDERS gets such a twin, for its largest size.

Tests marked ``mpi`` or ``megatron`` are deselected where that software is not installed, and the
run's summary says so.
"""

import contextlib
import gc
import importlib.util
import inspect
import json
import os
import pickle
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from support import SUPPORT

from fp8overlap import _mps
from fp8overlap._native import is_hopper
from fp8overlap.testing import launch

HAS_GPU = torch.cuda.is_available()
HAS_HOPPER = HAS_GPU and is_hopper(torch.device("cuda", 0))
HAS_MPS = HAS_GPU and _mps.is_installed(os.environ)
#: By marker: the software that its tests need and this machine lacks.
MISSING = {}
if not shutil.which("mpirun"):
    MISSING["mpi"] = "Open MPI's mpirun"
if HAS_GPU and not importlib.util.find_spec("megatron"):
    MISSING["megatron"] = 'Megatron-Core (pip install ".[megatron]")'
CONCURRENT_FOLDERS = ("ops", "nn", "executor")
LAUNCH_TIMEOUT_S = 1200
_launches = {}

# The scripts that tests start import the tests' packages too. Without a GPU they also collect
# garbage more rarely. With one they do not, since garbage may hold its memory.
_folders = [SUPPORT.parent] if HAS_GPU else [SUPPORT.parent, SUPPORT / "startup"]
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [*map(str, _folders), os.environ.get("PYTHONPATH")])
)
torch.set_num_threads(1)  # The tensors are small, and the cores are shared with the ranks.
if not HAS_GPU:
    # Where ranks outnumber cores, Gloo's thread preempts the one whose lock it needs, and spins.
    # Under this policy, which the ranks inherit, a thread that wakes preempts none.
    with contextlib.suppress(OSError):  # Some sandboxes have only the default policy.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "ranks(*sizes, gpu_only, env, batch, queues): under torchrun"
    )
    config.addinivalue_line("markers", "gpu: needs a GPU")
    config.addinivalue_line("markers", "hopper: needs this library's Hopper kernels")
    config.addinivalue_line("markers", "mps: needs a GPU and MPS")
    config.addinivalue_line("markers", "mpi: needs mpirun")
    config.addinivalue_line("markers", "megatron: needs Megatron-Core")
    config.addinivalue_line("markers", "cpu: learns nothing from a GPU, so runs only without one")
    config.addinivalue_line("markers", "xdist_group(name): tests that share a launch")


def pytest_terminal_summary(terminalreporter):
    for mark, software in MISSING.items():
        line = f"The tests marked `{mark}` did not run. To run them, install {software}."
        terminalreporter.write_line(line, yellow=True)


@pytest.fixture
def device():
    return torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")


def pytest_generate_tests(metafunc):
    if mark := metafunc.definition.get_closest_marker("ranks"):
        if "world" not in metafunc.fixturenames:
            metafunc.fixturenames.append("world")
        extra = [pytest.param(n, marks=pytest.mark.gpu) for n in mark.kwargs.get("gpu_only", ())]
        size = max(mark.args, default=1)
        if queues := mark.kwargs.get("queues"):
            metafunc.fixturenames.append("queues")
            metafunc.parametrize("queues", queues, ids=lambda n: f"{n}queues")
        elif size > 1 and metafunc.definition.path.parent.name in CONCURRENT_FOLDERS:
            extra.append(pytest.param(size, marks=pytest.mark.mps, id=f"{size}ranks-mps"))
        metafunc.parametrize("world", [*mark.args, *extra], ids=lambda n: f"{n}ranks")


def _launch_of(item):
    if mark := item.get_closest_marker("ranks"):
        env = tuple(sorted(mark.kwargs.get("env", {}).items())) if HAS_GPU else ()
        if queues := item.callspec.params.get("queues"):
            env = (*env, ("CUDA_DEVICE_MAX_CONNECTIONS", str(queues)))
        world = item.callspec.params["world"]
        if HAS_GPU:  # Ranks that take turns on a GPU are slow, so a file has launches of its own.
            batch = mark.kwargs.get("batch", item.path.stem)
        else:  # One launch for all tests on two ranks would outlast the rest of a parallel run.
            batch = "integrations" * (world == 2 and item.path.parent.name == "integrations")
        return world, env, batch, bool(item.get_closest_marker("mps"))
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    marks = ["cpu" if HAS_GPU else "gpu", *["mps"] * (not HAS_MPS), *["hopper"] * (not HAS_HOPPER)]
    marks += MISSING
    unfit = [item for item in items if any(map(item.get_closest_marker, marks))]
    kept = set(items) - set(unfit)
    config.hook.pytest_deselected(items=unfit)
    items[:] = [item for item in items if item in kept]
    for item in items:
        if key := _launch_of(item):
            name = "-".join([str(key[0]), *(value for _, value in key[1]), key[2], "mps" * key[3]])
            item.add_marker(pytest.mark.xdist_group(name))


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # The modules and the tests stay, so the garbage collector need not search them.


def _run_launch(key, items):
    world, env, _, concurrent = key
    cases = []
    for item in items:
        wanted = inspect.signature(item.function).parameters
        params = {name: value for name, value in item.callspec.params.items() if name in wanted}
        cases.append((item.nodeid, item.module.__name__, item.originalname, params))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "cases").write_bytes(pickle.dumps(cases))
        worker = SUPPORT / "rank_worker.py"
        try:
            options = {"env": dict(env), "timeout": LAUNCH_TIMEOUT_S, "concurrent": concurrent}
            # Forking saves each rank's imports. Two ranks still start as a user's do, each with a
            # hash seed of its own.
            forks = [str(world)] if world > 2 and not HAS_GPU else []
            output = launch(1 if forks else world, worker, folder, *forks, **options).stdout
            trouble = None
        except (RuntimeError, TimeoutError) as error:
            output = trouble = str(error)
        results = {}
        for report in Path(folder).glob("rank*"):
            for line in report.read_text().splitlines():
                nodeid, rank, failure = json.loads(line)
                results.setdefault(nodeid, {})[rank] = failure
    print(output)
    return results, output, trouble and items[-1].nodeid


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    key = _launch_of(pyfuncitem)
    if key is None:
        return None
    if key not in _launches:
        mates = [item for item in pyfuncitem.session.items if _launch_of(item) == key]
        _launches[key] = _run_launch(key, mates)
    results, output, blamed = _launches[key]
    reports = results.get(pyfuncitem.nodeid, {})
    failures = [f"rank {rank}:\n{text}" for rank, text in sorted(reports.items()) if text]
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)
    if len(reports) < key[0] or blamed == pyfuncitem.nodeid:
        pytest.fail(f"the launch did not end well:\n{output[-4000:]}", pytrace=False)
    return True
