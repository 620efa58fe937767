"""Judges the facts. Nothing here touches the machine."""

from __future__ import annotations

import dataclasses
import difflib
import enum
import itertools
from collections.abc import Iterator
from pathlib import PurePath

from ..._settings import why_invalid
from . import driver as cuda
from .cublas_faults import FAULTS
from .driver import Gpu
from .libraries import WHEELS, Library, cuda_release, dotted
from .machine import Machine

#: The variables that the library, its build and its scripts read.
OWN_VARIABLES = tuple(
    f"FP8OVERLAP_{name}"
    for name in (
        "DEBUG_ALIGNMENT", "AUTOTUNE", "REPLAY", "EXCLUDE_ALGORITHMS", "HOST_ID",
        "ARCHS", "PYTHON", "RANKS", "TORCHES",
    )
)  # fmt: skip

_REINSTALL = "`pip install --force-reinstall --no-deps .` in fp8overlap's source folder"
_REPLACE_TORCH = "Install a build of torch for a CUDA release that the driver serves."
_FIRST_DRIVERS = {12: "525", 13: "580"}
_REPAIR_DRIVER = (
    "Reinstall the NVIDIA driver, or take the folder of a stale libcuda.so.1 off LD_LIBRARY_PATH."
)
_DRIVER_REMEDIES = {
    cuda.STUB_LIBRARY: "This is the toolkit's stub. Take its folder off LD_LIBRARY_PATH.",
    cuda.NO_DEVICE: "See that this user may open /dev/nvidia*, and that `nvidia-smi` lists a GPU.",
    cuda.SYSTEM_NOT_READY: "Start nvidia-fabricmanager, in the driver's version.",
    cuda.SYSTEM_DRIVER_MISMATCH: (
        "The library and the kernel module differ in version. Reboot after a driver update, or "
        "take the folder of this library off LD_LIBRARY_PATH."
    ),
    cuda.COMPAT_NOT_SUPPORTED: (
        "This GPU cannot use CUDA's forward compatibility package. Take its folder off the "
        "library path."
    ),
}


class Level(enum.Enum):
    #: FP8 cannot run on a GPU that is present, or nothing can run at all.
    ERROR = "error"
    #: It runs, but slowly, or with a risk.
    WARNING = "warning"
    NOTE = "note"


@dataclasses.dataclass(frozen=True)
class Finding:
    level: Level
    topic: str
    problem: str
    remedy: str


def has_gpu(machine: Machine) -> bool:
    """Whether there is a GPU that is meant to be used, be it in working order or not."""
    driver = machine.driver
    if driver.status == cuda.NO_DEVICE and "CUDA_VISIBLE_DEVICES" in machine.environment:
        return False
    fails = driver.broken or driver.status not in (0, cuda.NO_DEVICE, cuda.STUB_LIBRARY)
    return bool(driver.gpus or machine.device_files or fails)


def is_healthy(findings: list[Finding]) -> bool:
    return all(finding.level is not Level.ERROR for finding in findings)


def diagnose(machine: Machine) -> list[Finding]:
    """All findings, the gravest first."""
    findings = [*_extension(machine), *_driver(machine)]
    if has_gpu(machine):
        findings += [*_builds(machine), *_gpus(machine), *_peers(machine.driver.gpus)]
    if is_healthy(findings):
        findings += _trials(machine)  # Otherwise they would only repeat an error.
    findings += [*_libraries(machine), *_cublas(machine), *_environment(machine.environment)]
    return sorted(findings, key=lambda finding: list(Level).index(finding.level))


def _extension(machine: Machine) -> Iterator[Finding]:
    extension = machine.extension
    if extension.error:
        problem = f"There is no extension for Python {machine.python}."
        if extension.path:
            problem = f"{extension.path} cannot be loaded: {extension.error}."
        yield Finding(Level.ERROR, "extension", problem, f"Run {_REINSTALL}.")


def _driver(machine: Machine) -> Iterator[Finding]:
    driver = machine.driver
    if not has_gpu(machine):
        yield _no_gpu(machine)
    # Faults of a driver that has no GPU to serve stop nothing.
    level = Level.ERROR if has_gpu(machine) else Level.WARNING
    name = f"The driver {driver.path or 'libcuda.so.1'}"
    if driver.version:
        name += f" (CUDA {dotted(cuda_release(driver.version))})"
    builds = {"torch": _torch_major(machine), "fp8overlap": machine.extension.cuda_version // 1000}
    user, major = max(builds.items(), key=lambda build: build[1])

    if not driver.path and not driver.broken:
        if machine.device_files:
            problem = f"{machine.device_files[0]} exists, but not its driver: {driver.error}."
            remedy = "Install the NVIDIA driver. Start a container with `--gpus all`."
            yield Finding(level, "driver", problem, remedy)
    elif driver.version and driver.version // 1000 < major:
        release = _FIRST_DRIVERS.get(major, f"for CUDA {major}")
        yield Finding(
            level,
            "driver",
            f"{name} is too old for {user}, which was built with CUDA {major}.",
            f"Install driver {release} or later, or use builds of torch and fp8overlap for CUDA "
            f"{driver.version // 1000}. If the driver is newer than that, another libcuda.so.1 "
            "hides it: take that folder off LD_LIBRARY_PATH.",
        )
    elif driver.missing_symbols:
        problem = f"{name} lacks {', '.join(driver.missing_symbols)}."
        yield Finding(level, "driver", problem, _REPAIR_DRIVER)
    elif driver.error and (has_gpu(machine) or driver.status != cuda.NO_DEVICE):
        remedy = _DRIVER_REMEDIES.get(
            driver.status, f"See what `nvidia-smi` and `dmesg` say. {_REPAIR_DRIVER}"
        )
        yield Finding(level, "driver", f"{name} does not work: {driver.error}.", remedy)
    elif machine.extension.driver_error:
        problem = f"The extension refuses the driver: {machine.extension.driver_error}"
        yield Finding(level, "driver", problem, _REPAIR_DRIVER)


def _no_gpu(machine: Machine) -> Finding:
    visible = machine.environment.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and machine.driver.status == cuda.NO_DEVICE:
        problem = f"CUDA_VISIBLE_DEVICES is {visible!r}, which leaves no GPU."
        return Finding(Level.WARNING, "gpu", problem, "Unset it, or name a GPU that exists.")
    return Finding(
        Level.NOTE,
        "gpu",
        "There is no GPU. CPU tensors work, for tests: their FP8 is emulated.",
        "If there should be one, install the NVIDIA driver, or start the container with "
        "`--gpus all`.",
    )


def _torch_major(machine: Machine) -> int:
    return int((machine.torch.cuda or "0").partition(".")[0])


def _builds(machine: Machine) -> Iterator[Finding]:
    torch, extension = machine.torch, machine.extension
    if not torch.cuda:
        problem = f"torch {torch.version} was built without CUDA."
        yield Finding(Level.ERROR, "torch", problem, _REPLACE_TORCH)

    if not extension.error and not extension.cuda_version:
        yield Finding(
            Level.ERROR,
            "extension",
            "fp8overlap was built without CUDA, and serves CPU tensors only.",
            f"Put nvcc on PATH or set CUDA_HOME, unset FP8OVERLAP_ARCHS, and run {_REINSTALL}.",
        )
    elif torch.cuda and extension.cuda_version // 1000 not in (0, _torch_major(machine)):
        yield Finding(
            Level.WARNING,
            "extension",
            f"fp8overlap was built with CUDA {dotted(cuda_release(extension.cuda_version))}, but "
            f"calls the cuBLASLt of torch, which was built with CUDA {torch.cuda}.",
            f"Set CUDA_HOME to a CUDA {_torch_major(machine)} toolkit, and run {_REINSTALL}.",
        )


def _runs_on(architecture: str, gpu: Gpu) -> bool:
    """Machine code serves later minor versions too, unless its name ends in "a"."""
    built = divmod(int(architecture.rstrip("af")), 10)
    if architecture.endswith("a"):
        return built == gpu.capability
    return built[0] == gpu.capability[0] and built <= gpu.capability


def _gpus(machine: Machine) -> Iterator[Finding]:
    built = machine.extension.architectures
    for gpu in machine.driver.gpus:
        name = f"GPU {gpu.index} ({gpu.name}, compute capability {dotted(gpu.capability)})"
        if gpu.capability < (8, 9):
            problem = f"{name} has no FP8, which needs 8.9 or later."
            remedy = "Use an Ada, Hopper or Blackwell GPU. CUDA_VISIBLE_DEVICES hides the others."
            yield Finding(Level.ERROR, "gpu", problem, remedy)
        elif built and not any(_runs_on(architecture, gpu) for architecture in built):
            needed = "90a" if gpu.capability == (9, 0) else "{}{}".format(*gpu.capability)
            problem = f"{name} cannot run this build, which has code for {', '.join(built)}."
            remedy = f'Set FP8OVERLAP_ARCHS="{";".join([*built, needed])}", and run {_REINSTALL}.'
            yield Finding(Level.ERROR, "gpu", problem, remedy)

        reset = f"`nvidia-smi -i {gpu.index} -c DEFAULT`"
        if gpu.compute_mode == "prohibited":
            yield Finding(Level.ERROR, "gpu", f"{name} admits no process.", f"Run {reset} as root.")
        elif gpu.compute_mode == "exclusive":
            problem = f"{name} admits one process at a time, so ranks cannot share it."
            yield Finding(Level.NOTE, "gpu", problem, f"Use one rank a GPU, or run {reset}.")

        if not gpu.shares_memory:
            yield Finding(
                Level.WARNING,
                "peers",
                f'{name} cannot share memory between processes, which the "ipc" transport needs.',
                'Keep transport="auto", which falls back, or name "collective" or "host".',
            )


def _peers(gpus: list[Gpu]) -> Iterator[Finding]:
    apart = [
        f"{one.index}-{other.index}"
        for one, other in itertools.combinations(gpus, 2)
        if other.index not in one.peers or one.index not in other.peers
    ]
    if apart:
        yield Finding(
            Level.WARNING,
            "peers",
            f"These pairs of GPUs have no peer access: {', '.join(apart)}. A group with such a "
            'pair falls back from the "ipc" transport to a slower one.',
            "Form groups of GPUs that `nvidia-smi topo -p2p w` shows as connected.",
        )


def _trials(machine: Machine) -> Iterator[Finding]:
    if machine.torch.error:
        problem = f"torch {machine.torch.version} cannot use the GPU: {machine.torch.error}"
        yield Finding(Level.ERROR, "torch", problem, _REPLACE_TORCH)
    for trial in machine.trials:
        if trial.error:
            yield Finding(
                Level.ERROR,
                "gemm",
                f"A tiny FP8 GEMM fails on {trial.device}: {trial.error}",
                "Attend to the warnings, and see that the device has free memory. "
                "`fp8overlap check --debug-alignment` shows the step that fails.",
            )


def _named(library: Library) -> str:
    return f"{library.path} ({dotted(library.version)})"


def _libraries(machine: Machine) -> Iterator[Finding]:
    remedy = "Take the toolkit's folder off LD_LIBRARY_PATH and LD_PRELOAD: torch brings its own."
    loaded: dict[str, list[Library]] = {}
    for library in machine.loaded:
        loaded.setdefault(library.name, []).append(library)
    for name, libraries in loaded.items():
        if len(libraries) > 1:
            problem = f"Several copies of {name} are loaded: {', '.join(map(_named, libraries))}."
            yield Finding(Level.WARNING, "libraries", problem, remedy)

    halves = [*loaded.get("libcublas", []), *loaded.get("libcublasLt", [])]
    if [half.name for half in halves] == ["libcublas", "libcublasLt"] and (
        halves[0].version != halves[1].version
    ):
        problem = f"{_named(halves[0])} and {_named(halves[1])} are of different releases."
        yield Finding(Level.WARNING, "libraries", problem, remedy)

    for copy, library in itertools.product(machine.other_copies, machine.loaded):
        # A wheel's file is named after its major version alone, as in libcublasLt.so.13.
        same_major = f"{PurePath(library.path).name}.".startswith(f"{PurePath(copy.path).name}.")
        if copy.found_through == WHEELS and same_major:
            problem = f"{_named(library)} is loaded in place of {copy.path}, which pip installed."
            yield Finding(Level.WARNING, "libraries", problem, remedy)


def _cublas(machine: Machine) -> Iterator[Finding]:
    hopper = any(gpu.capability == (9, 0) for gpu in machine.driver.gpus)
    versions = {each.version for each in machine.loaded if each.name == "libcublasLt"}
    for version, fault in itertools.product(sorted(filter(None, versions)), FAULTS):
        if fault.since <= version < fault.fixed and (hopper or not fault.hopper_only):
            problem, fixed = f"cuBLASLt {dotted(version)} {fault.text}.", dotted(fault.fixed)
            if fault.avoided:
                remedy = f"None is needed: {fault.answer}. Other callers need cuBLAS {fixed}."
                yield Finding(Level.NOTE, "cublas", problem, remedy)
            else:
                remedy = f"{fault.answer}, or use a torch that brings cuBLAS {fixed} or later."
                yield Finding(Level.WARNING, "cublas", problem, remedy)


def _environment(variables: dict[str, str]) -> Iterator[Finding]:
    for name, value in variables.items():
        word = value.strip().lower()
        on, off = word in ("1", "true", "on", "yes"), word in ("0", "false", "off", "no")
        level, remedy = Level.NOTE, "Unset it, unless that is what you want."
        if invalid := why_invalid({name: value}):
            yield Finding(Level.ERROR, "environment", f"{name} makes the import fail.", invalid)
            continue
        if name.startswith("FP8OVERLAP_") and name not in OWN_VARIABLES:
            (nearest,) = difflib.get_close_matches(name, OWN_VARIABLES, n=1, cutoff=0)
            level, effect = Level.WARNING, "fp8overlap reads no variable of that name"
            remedy = f"Unset it, or correct it. The nearest name is {nearest}."
        elif name in ("FP8OVERLAP_DEBUG_ALIGNMENT", "CUDA_LAUNCH_BLOCKING") and on:
            level, effect = Level.WARNING, "the host waits for each step, so nothing overlaps"
            remedy = "Unset it when you have finished debugging."
        elif name == "FP8OVERLAP_AUTOTUNE" and off:
            effect = "results repeat between runs, but GEMMs may be slower"
        elif name == "FP8OVERLAP_REPLAY" and off:
            effect = "every call queues its steps one by one, which takes the host longer"
        elif name == "FP8OVERLAP_EXCLUDE_ALGORITHMS" and word:
            effect = "cuBLASLt's fastest algorithms may be left out"
        elif name == "FP8OVERLAP_HOST_ID" and word:
            effect = 'ranks with another value count as remote, and use the "collective" transport'
        elif name == "CUDA_DEVICE_MAX_CONNECTIONS" and word == "1":
            effect = "all streams share one hardware queue; calls are planned to overlap in it"
            remedy = "Keep it if your framework sets it, as Megatron does."
        else:
            continue
        yield Finding(level, "environment", f"{name} is {value!r}: {effect}.", remedy)
