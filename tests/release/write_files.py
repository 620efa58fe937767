"""Writes files/ with release 0.1.0, and refuses any other code.

    PYTHONPATH=RELEASE:tests python -P -m release.write_files

RELEASE is a built checkout of commit 4d75a1d. It needs Megatron-Core but no GPU. Use the oldest
torch that the library supports, so that all can open the files. files/bench.json is not written
here: it is the release's `fp8overlap bench --json` on a GPU.
"""

import hashlib
import json
import pickle
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import fp8overlap as fo
from fp8overlap.testing import init_ranks, launch
from release import cases, interface
from release.cases import FILES, path_of

#: Of the release's Python sources, joined in the order of their paths.
RELEASE_SHA256 = "d4ffd5c6f3cc45e77995d65600e0592ae642f1a7ceb79358be858a80773e4a1f"


def require_the_release():
    folder = Path(fo.__file__).parent
    sources = b"".join(path.read_bytes() for path in sorted(folder.rglob("*.py")))
    if hashlib.sha256(sources).hexdigest() != RELEASE_SHA256:
        sys.exit(f"{folder} is not release 0.1.0. Put a checkout of 4d75a1d on PYTHONPATH.")


def write_layers(named_cases, build=cases.build):
    for name, case in named_cases.items():
        layer = build(case, seed=0)
        for gain in (1.25, 3, 1.5, 2):  # Fills delayed scaling's history.
            cases.step(layer, case, gain)
        torch.save(layer.state_dict(), path_of(name, "state"))
        if build is cases.build:
            torch.save(layer, path_of(name, "layer"))


def write_interface():
    """JSON with one name or flag a line."""

    def lines(mapping, depth, indent=""):
        if not depth:
            return json.dumps(mapping)
        inner = indent + "  "
        items = (f'{inner}"{key}": {lines(v, depth - 1, inner)}' for key, v in mapping.items())
        return "{\n" + ",\n".join(items) + f"\n{indent}}}"

    modules = {name: interface.describe_module(name) for name in interface.MODULES}
    flags = {name: interface.describe_flags(each) for name, each in interface.parsers().items()}
    (FILES / "interface.json").write_text(lines(modules, 2) + "\n")
    (FILES / "flags.json").write_text(lines(flags, 2) + "\n")


def main():
    require_the_release()
    init_ranks("cpu")
    if dist.is_initialized():
        write_layers(cases.TWO_RANKS)
        write_layers(cases.MEGATRON, cases.build_megatron)
        dist.destroy_process_group()
        return
    FILES.mkdir(exist_ok=True)
    write_interface()
    write_layers(cases.ONE_RANK)
    recipes = [fo.Recipe(**fields) for fields in cases.RECIPES]
    (FILES / "recipes.pickle").write_bytes(pickle.dumps(recipes))
    for scaling in cases.WEIGHT_SCALINGS:
        name = f"fp8_{scaling}"
        weight = fo.quantize(cases.full_weight(cases.ONE_RANK[name], seed=0), scaling)
        torch.save(weight, path_of(name, "quantized"))
    launch(2, "-m", "release.write_files", env={"PYTHONSAFEPATH": "1"})


if __name__ == "__main__":
    main()
