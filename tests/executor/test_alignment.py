import re
from unittest import mock

import pytest
import torch
from support.operations import (
    OPERATIONS,
    TOLERANCE,
    Tally,
    embedded,
    exact_product,
    make_operand,
    make_problem,
    poisoned,
    relative_error,
    replanned,
    split_gathers,
    transports,
    world_buffer,
)

import fp8overlap as fo
from fp8overlap._ops import arguments as planning
from fp8overlap._schedule import costs
from fp8overlap._schedule.builder import WORKSPACE_BYTES, Builder
from fp8overlap._schedule.steps import Gemm


def refusal(device, x, weight, out=None):
    """The message. Nothing may have been written, and the device must still work."""
    if out is None:
        out = poisoned(len(x.data), len(weight.data), device=device)
    with pytest.raises(fo.AlignmentError) as raised:
        fo.gemm(x, weight, out=out)
    assert isinstance(raised.value, ValueError)
    assert out.isnan().all()
    good = [make_operand(seed, (16, 32), "tensor", device) for seed in (0, 1)]
    assert relative_error(fo.gemm(*good), exact_product(*good)) <= TOLERANCE
    return str(raised.value)


@pytest.mark.parametrize("scaling", ["tensor", None])
def test_odd_in_features_are_blamed_alone(device, scaling):
    x, weight = (make_operand(0, (rows, 767), scaling, device) for rows in (2048, 128))
    numbers = set(re.findall(r"\d+", message := refusal(device, x, weight)))
    assert {"767", "16", "768"} <= numbers
    assert not {"2048", "128"} & numbers
    assert "in_features" in message


def test_odd_out_features(device):
    x, weight = (make_operand(0, (rows, 64), "row", device) for rows in (5, 36))
    assert re.search(r"out has 36 out_features.*Pad out_features to 40", refusal(device, x, weight))
    wide = fo.gemm(x, weight, out_dtype=torch.float32)
    assert relative_error(wide, exact_product(x, weight)) <= TOLERANCE


def test_pointers_leading_dimensions_and_transposed_views(device):
    x, weight = (make_operand(0, (rows, 64), "tensor", device) for rows in (32, 128))
    out = poisoned(32, 128, device=device)
    transposed = fo.QuantizedTensor(weight.data.t().contiguous().t(), weight.scale)
    for words, arguments in [
        (r"x's pointer 0x\w+ is 1 bytes? past", (embedded(x, 1, 15), weight)),
        (r"weight's pointer 0x\w+ is 8 bytes past", (x, embedded(weight, 8, 8))),
        (r"out's pointer 0x\w+ is 4 bytes past", (x, weight, embedded(out, 2, 6))),
        (r"x's leading dimension is 72 bytes.* 80", (embedded(x, 0, 8), weight)),
        (r"weight's leading dimension is 1000 bytes.* 1008", (x, embedded(weight, 0, 936))),
        (r"out's leading dimension is 258 bytes.* 136", (x, weight, embedded(out, 0, 1))),
        (r"weight's last dimension has stride 128", (x, transposed)),
        (r"out's last dimension has stride 32", (x, weight, out.view(128, 32).t())),
    ]:
        assert re.match(f"gemm: {words}", refusal(device, *arguments))


def test_a_cached_plan_checks_each_calls_pointers(device):
    x, weight = (make_operand(0, (rows, 64), "tensor", device) for rows in (32, 128))
    fo.gemm(embedded(x, 16, 0), weight)
    assert "x's pointer" in refusal(device, embedded(x, 4, 12), weight)


def test_one_row_has_no_leading_dimension(device):
    x, weight = (make_operand(0, (rows, 64), "tensor", device) for rows in (1, 128))
    out = embedded(poisoned(1, 128, device=device), 0, 3)
    fo.gemm(embedded(x, 0, 5), weight, out=out)
    assert relative_error(out, exact_product(x, weight)) <= TOLERANCE


@pytest.mark.ranks(2, batch="operations")
def test_overlapped_operations_refuse_before_they_communicate(device):
    with Tally() as tally:
        for transport in transports(device):
            buffer = world_buffer(device, transport)
            for operation in OPERATIONS:
                _, x, weight, expected = problem = make_problem(operation, buffer)
                out = poisoned(*expected.shape, device=device)
                crooked = embedded(out, 1, 7)
                for name, arguments, target in [
                    ("x", (embedded(x, 8, 8), weight), out),
                    ("weight", (x, embedded(weight, 0, 4)), out),
                    ("out", (x, weight), crooked),
                ]:
                    with pytest.raises(fo.AlignmentError, match=f"^{operation.__name__}: {name}'s"):
                        operation(*arguments, buffer, out=target)
                tally.untouched((transport, operation.__name__), out, crooked)
                tally.close_to((transport, operation.__name__), problem.run(buffer), expected)
            buffer.synchronize()


@pytest.mark.ranks(4, batch="operations")
def test_three_streams_share_one_workspace(device, world):
    """A third of 32 MiB is no multiple of 256 bytes: slices cut at thirds fault in cuBLASLt."""
    buffer, workspaces = world_buffer(device), set()
    problem = make_problem(fo.all_gather_gemm, buffer, (256, 768), 768)

    def on_three_streams(recut):
        class Planned(Builder):
            def finish(self, outputs):
                schedule = super().finish(outputs)
                workspaces.update(s.workspace for s in schedule.steps if isinstance(s, Gemm))
                steps = tuple(recut(s) if isinstance(s, Gemm) else s for s in schedule.steps)
                return schedule._replace(steps=steps)

        return replanned(planning, "Builder", lambda topology, *_: Planned(topology, 3))

    def cut_at_thirds(step):
        offsets = sorted(each.offset for each in workspaces)
        offset = offsets[0] + offsets.index(step.workspace.offset) * (WORKSPACE_BYTES // 3)
        return step._replace(workspace=step.workspace._replace(offset=offset))

    out = poisoned(*problem.expected.shape, device=device)
    with (
        mock.patch.object(costs, "gather_chunks", return_value=(0.0, (1,) * world)),
        split_gathers(poll=False),
        Tally() as tally,
    ):
        with (
            on_three_streams(cut_at_thirds),
            pytest.raises(
                fo.AlignmentError, match=r"workspace pointer \w+ is 170 bytes past.* 256"
            ),
        ):
            problem.run(buffer, method="split", out=out)
        tally.untouched("the refused call", out)
        with on_three_streams(lambda step: step):
            tally.close_to("three streams", problem.run(buffer, method="split"), problem.expected)
    first, second, third = sorted(workspaces)
    assert first.offset + first.num_bytes <= second.offset <= third.offset - second.num_bytes
    assert third.offset + third.num_bytes - first.offset <= WORKSPACE_BYTES
