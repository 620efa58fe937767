"""``fp8overlap doctor``, on stand-in libraries that the tests compile and on described machines."""

import copy
import importlib.util
import json
import multiprocessing
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import fp8overlap as fo
from fp8overlap._cli.doctor import machine as facts
from fp8overlap._cli.doctor import report
from fp8overlap._cli.doctor.driver import Driver, Gpu, probe_driver
from fp8overlap._cli.doctor.findings import OWN_VARIABLES, diagnose, is_healthy
from fp8overlap._cli.doctor.libraries import WHEELS, Copy, Library
from fp8overlap._cli.doctor.machine import Extension, Machine, Torch, Trial
from fp8overlap._cli.doctor.worker import ProbeError, Worker
from fp8overlap._native import core

PACKAGE = Path(fo.__file__).parent
EXTENSION = Path(importlib.util.find_spec("fp8overlap._C").origin)
#: Deselects a test if there is neither a GPU nor a build for one.
needs_cuda_build = [] if core.cuda_version else [pytest.mark.gpu]

#: Three GPUs, of which the last is older and has no peers.
DRIVER = r"""
#include <stdint.h>
#include <stdio.h>
#include <string.h>
int cuDriverGetVersion(int* version) { *version = VERSION; return 0; }
int cuInit(unsigned flags) { return STATUS; }
int cuGetErrorName(int status, const char** name) { *name = "CUDA_ERROR_STAND_IN"; return 0; }
int cuDeviceGetCount(int* count) { *count = 3; return 0; }
int cuDeviceGet(int* device, int index) { *device = 10 + index; return 0; }
int cuDeviceGetName(char* name, int size, int device) {
  snprintf(name, size, "Stand-in %d", device);
  return 0;
}
int cuDeviceTotalMem_v2(size_t* bytes, int device) { *bytes = 80ull << 30; return 0; }
int cuDeviceCanAccessPeer(int* can, int a, int b) { *can = a != 12 && b != 12; return 0; }
int cuDeviceGetAttribute(int* value, int which, int device) {
  const int old = device == 12;
  *value = which == 75 ? 9 - old : which == 20 ? 3 * old : which == 102 || (which == 103 && !old);
  return 0;
}
static int unsupported(void) { return 801; }
int cuGetProcAddress_v2(const char* name, void** address, int version, uint64_t flags, int* how) {
  const int absent = strcmp(name, ABSENT) == 0;
  *address = absent ? NULL : (void*)unsupported;
  if (how) *how = absent;
  return 0;
}
"""

#: Any of the other libraries, by the name of its file.
LIBRARY = r"""
#include <stdio.h>
static const int parts[] = {VERSION};
int cublasGetProperty(int part, int* value) { *value = parts[part]; return 0; }
int cublasLtGetProperty(int part, int* value) { return cublasGetProperty(part, value); }
int cudaRuntimeGetVersion(int* value) { *value = parts[0] * 1000 + parts[1] * 10; return 0; }
int ncclGetVersion(int* value) {
  puts("a library's own log line");
  fflush(stdout);
  *value = parts[0] * 10000 + parts[1] * 100 + parts[2];
  return 0;
}
"""


def compile_library(path, source, *flags):
    path.parent.mkdir(parents=True, exist_ok=True)
    command = ["cc", "-shared", "-fPIC", "-Wl,-Bsymbolic", *flags, "-x", "c", "-", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)
    return path


def stand_in_driver(folder, version=13000, status=0, absent="", unexported=None):
    """``absent`` is unknown to cuGetProcAddress, and ``unexported`` to dlsym."""
    flags = [f"-DVERSION={version}", f"-DSTATUS={status}", f'-DABSENT="{absent}"']
    flags += [f"-D{unexported}=renamed"] if unexported else []
    return compile_library(folder / "libcuda.so.1", DRIVER, *flags)


def stand_in_library(path, version):
    return compile_library(path, LIBRARY, f"-DVERSION={version.replace('.', ',')}")


def doctor(*arguments, cwd=None, **env):
    command = [sys.executable, "-m", "fp8overlap", "doctor", *arguments]
    return subprocess.run(
        command, cwd=cwd, env=os.environ | env, capture_output=True, text=True, timeout=300,
        check=False,
    )  # fmt: skip


def hopper(index=0, **changes):
    gpu = {"name": "H100", "capability": (9, 0), "memory_bytes": 80 << 30, "peers": [1 - index]}
    return Gpu(**gpu | {"index": index, "compute_mode": "default", "shares_memory": True} | changes)


def described(**changes):
    """A machine without findings, but for the changes."""
    healthy = {
        "fp8overlap": "1.0",
        "python": "3.12.0",
        "torch": Torch("2.11.0", "13.0", gpu_count=2),
        "extension": Extension("/site/_C.so", cuda_version=13000, architectures=["90a", "100"]),
        "driver": Driver("/lib/libcuda.so.580", 13000, gpus=[hopper(0), hopper(1)]),
        "device_files": ["/dev/nvidia0"],
        "trials": [Trial("cuda:0"), Trial("cuda:1")],
        "loaded": [Library("libcublasLt", "/site/libcublasLt.so.13", (13, 8, 0))],
        "other_copies": [Copy("libcublasLt", "/cuda-12/libcublasLt.so.12", "LD_LIBRARY_PATH")],
        "environment": {"FP8OVERLAP_AUTOTUNE": "1", "CUDA_LAUNCH_BLOCKING": "0"},
    }
    return Machine(**healthy | copy.deepcopy(changes))


def one_gpu(**changes):
    return {"driver": Driver("/lib/libcuda.so.580", 13000, gpus=[hopper(**changes)])}


def failing_driver(status):
    return {"driver": Driver("/x/libcuda.so.1", 13000, error=f"error {status}", status=status)}


def cublas(*version):
    return {"loaded": [Library("libcublasLt", "/site/libcublasLt.so", version)]}


def test_healthy_machine_has_no_findings():
    text = report.as_text(described(), diagnose(described()))
    assert diagnose(described()) == []
    assert "13.8.0  /site/libcublasLt.so.13" in text
    assert "/cuda-12/libcublasLt.so.12 (LD_LIBRARY_PATH)" in text
    assert "H100, compute capability 9.0, 80 GiB, peer access to 1" in text
    assert text.endswith("FP8 runs on every GPU.")


#: name: (changes, the level of the only finding, words of its problem or remedy)
FAULTS = {
    "no driver in the container": (
        {"driver": Driver(error="cannot open")}, "error", "/dev/nvidia0", "--gpus all"),
    "driver hangs": (
        {"driver": Driver(error="it hung", broken=True), "device_files": []}, "error", "it hung"),
    "driver older than torch": (
        {"driver": Driver("/lib/libcuda.so.535", 12020, gpus=[hopper()]),
         "torch": Torch("2.11.0", "13.0", error="no driver")},
        "error", "/lib/libcuda.so.535 (CUDA 12.2)", "built with CUDA 13", "driver 580"),
    "stub driver": (failing_driver(34), "error", "/x/libcuda.so.1", "stub"),
    "driver updated without a reboot": (failing_driver(803), "error", "Reboot"),
    "no fabric manager": (failing_driver(802), "error", "fabricmanager"),
    "GPU not permitted": (failing_driver(100), "error", "/dev/nvidia*"),
    "GPUs hidden": (
        failing_driver(100) | {"environment": {"CUDA_VISIBLE_DEVICES": "7"}}, "warning", "'7'"),
    "no GPU": (failing_driver(100) | {"device_files": []}, "note", "no GPU"),
    "driver refused": (
        {"extension": Extension("/_C.so", None, 13000, ["90a"], "it lacks cuMemMap")},
        "error", "cuMemMap"),
    "no extension": ({"extension": Extension(None, "absent")}, "error", "3.12.0", "pip install"),
    "extension without CUDA": ({"extension": Extension("/_C.so")}, "error", "nvcc"),
    "extension of another CUDA": (
        {"extension": Extension("/_C.so", None, 12090, ["90a"])}, "warning", "12.9", "13.0"),
    "torch without CUDA": ({"torch": Torch("2.13.0+cpu", None)}, "error", "2.13.0+cpu"),
    "torch fails": ({"torch": Torch("2.11.0", "13.0", error="busy")}, "error", "busy"),
    "GPU without FP8": (one_gpu(capability=(8, 6)), "error", "8.6", "8.9"),
    "GPU not built for": (one_gpu(capability=(12, 0)), "error", '"90a;100;120"'),
    "later GPU than 90a": (one_gpu(capability=(9, 1)), "error", '"90a;100;91"'),
    "GPU prohibited": (one_gpu(compute_mode="prohibited"), "error", "-c DEFAULT"),
    "GPU exclusive": (one_gpu(compute_mode="exclusive"), "note", "one rank a GPU"),
    "memory not shareable": (one_gpu(shares_memory=False), "warning", '"ipc"'),
    "peer access one way": (
        {"driver": Driver("/libcuda.so", 13000, gpus=[hopper(0), hopper(1, peers=[])])},
        "warning", "0-1"),
    "GEMM fails": ({"trials": [Trial("cuda:0"), Trial("cuda:1", "full")]}, "error", "cuda:1: full"),
    "two runtimes": (
        {"loaded": [Library("libcudart", "/a", (12, 9)), Library("libcudart", "/b", (13, 0))]},
        "warning", "/a (12.9)", "/b (13.0)"),
    "pip's cuBLASLt hidden": (
        {"loaded": [Library("libcublasLt", "/cuda/libcublasLt.so.13.8.0.4", (13, 8, 0))],
         "other_copies": [Copy("libcublasLt", "/site/libcublasLt.so.13", WHEELS),
                          Copy("libcublasLt", "/site/libcublasLt.so.12", WHEELS)]},
        "warning", "/cuda/libcublasLt.so.13.8.0.4 (13.8.0)", "/site/libcublasLt.so.13"),
    "misspelt variable": (
        {"environment": {"FP8OVERLAP_AUTO_TUNE": "0"}}, "warning", "is FP8OVERLAP_AUTOTUNE."),
    "bad value": ({"environment": {"FP8OVERLAP_AUTOTUNE": "maybe"}}, "error", "'maybe'", "0 or 1"),
    "debugging left on": ({"environment": {"FP8OVERLAP_DEBUG_ALIGNMENT": "1"}}, "warning", "Unset"),
    "one queue": ({"environment": {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}}, "note", "Megatron"),
}  # fmt: skip


@pytest.mark.parametrize("name", FAULTS)
def test_each_fault_gives_one_finding_with_a_remedy(name):
    changes, level, *words = FAULTS[name]
    machine = described(**changes)
    findings = diagnose(machine)
    printed = json.loads(report.as_json(machine, findings))
    (finding,) = printed["findings"]
    assert finding["level"] == level
    assert printed["ok"] == (level != "error")
    assert finding["remedy"]
    for word in words:
        assert word in f"{finding['problem']} {finding['remedy']}"
    assert finding["remedy"] in " ".join(report.as_text(machine, findings).split())


def test_machine_code_serves_later_minor_versions():
    assert diagnose(described(**one_gpu(capability=(10, 3)))) == []


@pytest.mark.parametrize(
    ("version", "capability", "expected"),
    [
        ((12, 8, 3), (9, 0), ["bias", "no row", "splits", "hang", "misaligned"]),
        ((13, 1, 0), (9, 0), ["splits", "hang", "scalar scales", "misaligned"]),
        ((13, 1, 0), (10, 0), ["scalar scales", "misaligned"]),
        ((13, 2, 1), (10, 0), ["misaligned"]),
        ((13, 5, 1), (9, 0), ["capture", "splits"]),
        ((13, 10, 0), (9, 0), []),
    ],
)
def test_known_faults_follow_the_cublas_version(version, capability, expected):
    findings = diagnose(described(**cublas(*version), **one_gpu(capability=capability)))
    assert is_healthy(findings)
    for finding, words in zip(findings, expected, strict=True):
        assert words in finding.problem


def test_doctor_knows_every_variable_of_the_library():
    sources = "".join(path.read_text() for path in PACKAGE.rglob("*.py"))
    named = set(re.findall(r'"(FP8OVERLAP_[A-Z_]+)"', sources))
    assert "FP8OVERLAP_HOST_ID" in named
    assert named <= set(OWN_VARIABLES)


@pytest.mark.cpu
@pytest.mark.parametrize("start", ["module", "script"])
def test_a_bad_value_is_a_finding_and_the_probes_still_run(start, tmp_path):
    script = tmp_path / "fp8overlap"  # As pip writes it.
    script.write_text(
        "import sys\nfrom fp8overlap._cli import main\n"
        "if __name__ == '__main__':\n    sys.exit(main())\n"
    )
    program = ["-m", "fp8overlap"] if start == "module" else [script]
    result = subprocess.run(
        [sys.executable, *program, "doctor", "--json"], capture_output=True, text=True, check=False,
        env=os.environ | {"FP8OVERLAP_EXCLUDE_ALGORITHMS": "66;67"}, timeout=300,
    )  # fmt: skip
    assert result.returncode == 1 and "Traceback" not in result.stderr, result.stderr
    printed = json.loads(result.stdout)
    (error,) = (each for each in printed["findings"] if each["level"] == "error")
    assert "FP8OVERLAP_EXCLUDE_ALGORITHMS is '66;67'" in error["remedy"]
    assert printed["trials"] == [{"device": "cpu", "error": None}]


def test_tiny_gemm_notices_a_wrong_result(monkeypatch):
    monkeypatch.setattr(facts, "gemm", lambda *args, **kwargs: fo.gemm(*args, **kwargs) * 1.01)
    with pytest.raises(ArithmeticError, match=r"relative error of 0\.01"):
        facts.multiply("cpu")


@pytest.mark.cpu
def test_driver_probe_lists_the_gpus(tmp_path):
    path = stand_in_driver(tmp_path, version=13020)
    assert probe_driver(str(path)) == Driver(
        str(path),
        13020,
        gpus=[
            Gpu(0, "Stand-in 10", (9, 0), 80 << 30, "default", True, [1]),
            Gpu(1, "Stand-in 11", (9, 0), 80 << 30, "default", True, [0]),
            Gpu(2, "Stand-in 12", (8, 0), 80 << 30, "exclusive", False, []),
        ],
    )


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"version": 12040}, "(CUDA 12.4) is too old"),
        ({"unexported": "cuGetProcAddress_v2"}, "(CUDA 13.0) lacks cuGetProcAddress_v2"),
        ({"unexported": "cuDriverGetVersion"}, "lacks cuDriverGetVersion"),
        ({"unexported": "cuInit"}, "lacks cuInit"),
        ({"status": 803}, "cuInit fails with error 803 (CUDA_ERROR_STAND_IN)"),
    ],
    ids=str,
)
def test_faulty_driver_is_named(tmp_path, fault, words):
    path = stand_in_driver(tmp_path, **fault)
    finding = diagnose(described(driver=probe_driver(str(path))))[0]
    assert (finding.level.value, finding.topic) == ("error", "driver")
    assert str(path) in finding.problem
    assert words in finding.problem


def load_driver(driver):
    """Calls ``load_driver`` in a new process, without torch, and returns what it says."""
    script = f"""
import sys
sys.path.append({str(EXTENSION.parent)!r})
import _C
try:
    print(_C.load_driver())
except RuntimeError as error:
    print("RuntimeError:", error)
"""
    env = os.environ | {"LD_LIBRARY_PATH": str(driver.parent)}
    return subprocess.check_output([sys.executable, "-c", script], env=env, text=True, timeout=60)


MAJOR = core.cuda_version // 1000


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        pytest.param(fault, words, marks=needs_cuda_build, id=name)
        for name, fault, words in [
            ("old", {"version": (MAJOR - 1) * 1000 + 40}, f"{MAJOR - 1}.4"),
            ("no lookup", {"unexported": "cuGetProcAddress_v2"}, "cuGetProcAddress"),
            ("no version", {"unexported": "cuDriverGetVersion"}, "cuDriverGetVersion"),
            ("null symbol", {"absent": "cuMemMap"}, "cuMemMap"),
        ]
    ],
)
def test_extension_refuses_a_faulty_driver(tmp_path, fault, words):
    path = stand_in_driver(tmp_path, **{"version": MAJOR * 1000} | fault)
    message = load_driver(path)
    assert message.startswith("RuntimeError:")
    assert str(path) in message
    assert words in message
    assert re.search(r"(install|update|upgrade)\b.*driver", message, re.IGNORECASE)


@pytest.mark.parametrize("newer_by", [pytest.param(n, marks=needs_cuda_build) for n in (0, 1)])
def test_extension_takes_a_driver_of_its_major_version_or_later(tmp_path, newer_by):
    version = (MAJOR + newer_by) * 1000
    assert int(load_driver(stand_in_driver(tmp_path, version))) == version


@pytest.mark.cpu
def test_hung_probe_is_ended():
    others = set(multiprocessing.active_children())
    worker = Worker(timeout=0.2)
    with pytest.raises(ProbeError, match=r"hung for 0\.2 s"):
        worker.call(time.sleep, 600)
    assert set(multiprocessing.active_children()) <= others


@pytest.mark.cpu
def test_two_toolkits_without_a_gpu(tmp_path):
    """Libraries of two toolkits are loaded, and a third lies on the path."""
    versions = {
        "new/libcudart.so.13": "13.0.0",
        "new/libcublas.so.13": "13.1.0",
        "new/libnccl.so.2": "2.28.9",
        "old/libcudart.so.12": "12.9.0",
        "old/libcublasLt.so.12": "12.9.1",
    }
    paths = [stand_in_library(tmp_path / name, version) for name, version in versions.items()]
    unused = stand_in_library(tmp_path / "third" / "libcublasLt.so.11.11.3", "11.11.3")
    result = doctor(
        "--json",
        LD_PRELOAD=":".join(map(str, paths)),
        LD_LIBRARY_PATH=str(unused.parent),
        CUDA_VISIBLE_DEVICES="",
    )
    printed = json.loads(result.stdout)
    assert (result.returncode, printed["ok"], printed["has_gpu"]) == (0, True, False)
    assert printed["trials"] == [{"device": "cpu", "error": None}]
    assert printed["environment"]["LD_LIBRARY_PATH"] == str(unused.parent)
    loaded = {library["path"]: library["version"] for library in printed["loaded"]}
    assert [loaded[str(path)] for path in paths] == [
        [13, 0], [13, 1, 0], [2, 28, 9], [12, 9], [12, 9, 1]
    ]  # fmt: skip
    assert printed["other_copies"][0]["path"] == str(unused)
    mixed = " ".join(
        each["problem"] for each in printed["findings"] if each["topic"] == "libraries"
    )
    for named in (f"{paths[0]} (13.0)", f"{paths[3]} (12.9)", f"{paths[4]} (12.9.1)"):
        assert named in mixed


@pytest.mark.cpu
def test_crashing_extension_and_faulty_driver(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "fp8overlap", ignore=shutil.ignore_patterns("*.so"))
    crash = "__attribute__((constructor)) void crash(void) { *(volatile int*)0 = 0; }"
    extension = compile_library(tmp_path / "fp8overlap" / EXTENSION.name, crash)
    driver = stand_in_driver(tmp_path / "driver", unexported="cuGetProcAddress_v2")
    result = doctor(cwd=tmp_path, PYTHONPATH=str(tmp_path), LD_LIBRARY_PATH=str(driver.parent))
    text = " ".join(result.stdout.split())
    assert result.returncode == 1
    assert f"{extension} cannot be loaded: it ended the process (Segmentation fault)" in text
    assert f"{driver} (CUDA 13.0) lacks cuGetProcAddress_v2" in text
    assert "GPU 2 (Stand-in 12, compute capability 8.0) has no FP8" in text
    assert "no peer access: 0-2, 1-2" in text


@pytest.mark.gpu
def test_real_gpu_is_healthy():
    result = doctor("--json")
    printed = json.loads(result.stdout)
    assert (result.returncode, printed["has_gpu"]) == (0, True), printed["findings"]
    count = torch.cuda.device_count()
    assert printed["trials"] == [{"device": f"cuda:{i}", "error": None} for i in range(count)]
    gpu = printed["driver"]["gpus"][0]
    assert gpu["name"] == torch.cuda.get_device_name(0)
    assert tuple(gpu["capability"]) == torch.cuda.get_device_capability(0)
    versions = {library["name"]: library["version"] for library in printed["loaded"]}
    assert versions["libcublasLt"][0] == int(torch.version.cuda.partition(".")[0])
    assert versions["libcuda"][0] == printed["driver"]["version"] // 1000
