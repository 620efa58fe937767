"""Writes files/RELEASE with that release's own code, and refuses any other code.

    PYTHONPATH=CHECKOUT:tests python -P -m release.write_files models
    PYTHONPATH=CHECKOUT:tests python -P -m release.write_files layers

CHECKOUT is a built checkout of 4d75a1d (0.1.0) or c6d8c67 (0.2.0). No GPU is needed.

`models` writes the archives that models.py describes. They were written with torch 2.13 and
transformers 5.27. `layers` writes the other files of 0.1.0, which cases.py describes. It needs
Megatron-Core, and ran on the oldest torch that the library supports. bench.json is not written
here: it is the release's `fp8overlap bench --json` on a GPU.
"""

import hashlib
import json
import os
import pickle
import sys
import tarfile
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict

import fp8overlap as fo
from fp8overlap.testing import init_ranks, launch
from release import cases, interface, models
from release.cases import FILES, path_of

#: The releases, by the SHA-256 of their Python sources, joined in the order of their paths.
RELEASES = {
    "d4ffd5c6f3cc45e77995d65600e0592ae642f1a7ceb79358be858a80773e4a1f": "0.1.0",
    "161b2829e81353cd0d4a815120c5f5555046f3ea466882de61b60252c968d17e": "0.2.0",
}
CPU = torch.device("cpu")


def imported_release():
    folder = Path(fo.__file__).parent
    sources = b"".join(path.read_bytes() for path in sorted(folder.rglob("*.py")))
    if release := RELEASES.get(hashlib.sha256(sources).hexdigest()):
        return release
    sys.exit(f"{folder} is no release. Put a checkout of 4d75a1d or c6d8c67 on PYTHONPATH.")


def write_checkpoint(case, model, optimizer):
    rank, world = cases.rank_and_world()
    if case.interface != "classes":
        state = {"model": model.state_dict()}
        if optimizer:
            state["model"], state["optimizer"] = get_state_dict(model, optimizer)
    else:
        if world == 1:
            dcp.save({"model": model.state_dict()}, checkpoint_id="plain_checkpoint")
        state = {"model": fo.sharded_state_dict(model)}
        if optimizer:
            state[f"optimizer{rank}"] = optimizer.state_dict()
    dcp.save(state, checkpoint_id="checkpoint")


def write_model(release, name):
    """Writes this rank's files into the current folder."""
    case, rank = models.MODELS[name], cases.rank_and_world()[0]
    model, optimizer, expected = case.build(0, CPU), None, {}
    if not case.is_fp8:
        optimizer = models.new_optimizer(model, lr=0.02)
        models.train_step(model, optimizer, name, CPU)
        torch.save(optimizer.state_dict(), f"optimizer.{rank}.pt")
        expected["moments"] = models.whole_moments(model, optimizer)
    torch.save(model.state_dict(), f"state.{rank}.pt")
    if models.has_pickle(release, name):
        torch.save(model, f"model.{rank}.pt")
    expected["state"] = models.whole_state(model)
    with torch.no_grad():
        expected["output"] = models.forward(model.eval(), name, CPU).clone()
    torch.save(expected, f"expected.{rank}.pt")
    if models.has_checkpoint(release, name):
        write_checkpoint(case, model, optimizer)


def anonymous(entry):
    entry.mtime = entry.uid = entry.gid = 0
    entry.uname = entry.gname = ""
    return entry


def write_models(release, scratch):
    rank, world = cases.rank_and_world()
    for name, case in models.MODELS.items():
        if release in case.releases and world in case.worlds:
            folder = Path(scratch, f"{name}.{world}")
            folder.mkdir(exist_ok=True)
            os.chdir(folder)  # A checkpoint records its path, which should be a relative one.
            write_model(release, name)
            if world > 1:
                dist.barrier()
            if rank == 0:
                with tarfile.open(models.archive_of(release, name), "w:xz") as archive:
                    archive.add(".", filter=anonymous)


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


def write_loose_files():
    if dist.is_initialized():
        write_layers(cases.TWO_RANKS)
        write_layers(cases.MEGATRON, cases.build_megatron)
        return
    write_interface()
    write_layers(cases.ONE_RANK)
    recipes = [fo.Recipe(**fields) for fields in cases.RECIPES]
    (FILES / "recipes.pickle").write_bytes(pickle.dumps(recipes))
    for scaling in cases.WEIGHT_SCALINGS:
        name = f"fp8_{scaling}"
        weight = fo.quantize(cases.full_weight(cases.ONE_RANK[name], seed=0), scaling)
        torch.save(weight, path_of(name, "quantized"))


def main(what, scratch=None):
    """Runs in one process, which then starts it again on two ranks."""
    release = imported_release()
    if what != "models" and (what, release) != ("layers", "0.1.0"):
        sys.exit(__doc__)
    init_ranks("cpu")
    start = Path.cwd()
    with tempfile.TemporaryDirectory() as own_scratch:
        if what == "models":
            write_models(release, scratch or own_scratch)
        else:
            write_loose_files()
        os.chdir(start)
        if dist.is_initialized():
            dist.destroy_process_group()
        else:
            launch(2, "-m", "release.write_files", what, own_scratch, env={"PYTHONSAFEPATH": "1"})


if __name__ == "__main__":
    main(*sys.argv[1:])
