"""The simulator catches what it claims to catch, and counts right."""

import copy
import inspect
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

simgpu = pytest.importorskip("simgpu")


@pytest.mark.parametrize(
    ("cuda_version", "reason"), [("13.0", "torch 2.13.0 is a GPU build"), (None, "there is no g++")]
)
def test_says_why_it_cannot_be_built(tmp_path, cuda_version, reason):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").touch()
    (tmp_path / "torch/version.py").write_text(f"__version__, cuda = '2.13.0', {cuda_version!r}")
    script = Path(__file__).parents[1] / "simulated_gpu/build_libraries.py"
    variables = os.environ | dict.fromkeys(["PYTHONPATH", "PATH", "XDG_CACHE_HOME"], str(tmp_path))
    build = subprocess.run([sys.executable, script], env=variables, capture_output=True, text=True)
    assert build.returncode == 1
    assert f"Simulated GPUs cannot be had: {reason}" in build.stderr


def test_catches_a_missing_wait(ranks):
    def reduce():
        total = torch.ones(4, device="cuda")
        work = dist.all_reduce(total, async_op=True)
        with pytest.raises(RuntimeError, match="reads memory of all_reduce"):
            total * 2
        work.wait()
        return total.tolist()

    assert ranks(2, reduce) == [[2.0] * 4] * 2


def test_catches_collectives_that_differ(ranks):
    with pytest.raises(RuntimeError, match="collectives differ"):
        ranks(2, lambda: dist.all_reduce(torch.ones(1 + dist.get_rank(), device="cuda")))


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_catches_a_tensor_on_the_wrong_device(other):
    ones = torch.ones(4, device="cuda:0")
    with pytest.raises(RuntimeError, match="on the same device"):
        ones + torch.ones(4, device=other)
    assert (ones + torch.tensor(1.0)).tolist() == [2.0] * 4


def test_a_16_bit_product_is_rounded_once_and_takes_one_type():
    torch.manual_seed(0)
    left, right = torch.randn(8, 512).bfloat16(), torch.randn(512, 8).bfloat16()
    assert torch.equal((left.cuda() @ right.cuda()).cpu(), (left.float() @ right.float()).bfloat16())
    with pytest.raises(RuntimeError, match="same dtype"):
        left.cuda() @ right.float().cuda()


def test_memory_has_a_peak_and_a_cap():
    before = simgpu.used_bytes()
    simgpu.reset_peak()
    with simgpu.memory_cap(before + 4096):
        torch.empty(1024, device="cuda")
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(1025, device="cuda")
    assert simgpu.used_bytes() == before
    assert simgpu.peak_bytes() == torch.cuda.max_memory_allocated() == before + 4096


def test_no_kernel_runs_after_a_device_side_assert(ranks):
    def look_up():
        with pytest.raises(RuntimeError, match="device-side assert"):
            nn.functional.embedding(torch.tensor([9], device="cuda"), torch.ones(4, 2, device="cuda"))
        torch.ones(1, device="cuda")

    with pytest.raises(RuntimeError, match="device-side assert"):
        ranks(1, look_up)


def test_a_non_blocking_copy_to_the_host_ends_at_its_event():
    ones = torch.ones(4, device="cuda")
    first = ones.to("cpu", non_blocking=True)
    event = torch.cuda.current_stream().record_event()
    second = ones.to("cpu", non_blocking=True)
    assert first.is_pinned()
    assert first.isnan().all()
    event.synchronize()
    assert first.tolist() == [1.0] * 4
    assert second.isnan().all()
    torch.cuda.synchronize()
    assert second.tolist() == [1.0] * 4


def test_catches_pinned_memory_written_during_its_copy():
    pinned = torch.ones(4).pin_memory()
    pinned.to("cuda", non_blocking=True)
    pinned.zero_()
    with pytest.raises(RuntimeError, match="wrote pinned memory"):
        torch.cuda.synchronize()


def test_a_stream_is_current_inside_its_context():
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        assert torch.cuda.current_stream() == side != torch.cuda.default_stream()
    assert torch.cuda.current_stream() == torch.cuda.default_stream()


def test_events_give_the_time_between_them():
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    time.sleep(0.01)
    torch.cuda.current_stream().record_event(stop).synchronize()
    assert start.elapsed_time(stop) >= 10


def test_counts_kernel_bytes_and_waits():
    x, rows = torch.ones(8, 16, device="cuda"), torch.tensor([0, 1], device="cuda")
    with simgpu.count() as counts:
        x.t()[2:].unsqueeze(0)
        x * x[:1].expand(8, 16)
        x.add_(1)
        x.bfloat16()
        x.softmax(-1)
        x.index_select(0, rows)
    assert counts.kernel_bytes == {
        "mul": 512 + 64 + 512,
        "add_": 2 * 512,
        "copy_": 512 + 256,
        "_softmax": 2 * 512,
        "index_select": 16 + 2 * 128,
    }
    assert not counts.waits
    with simgpu.count() as counts:
        x.sum().item()
        x.cpu()
        x.to("cpu", non_blocking=True)
    assert [cause for cause, _ in counts.waits.elements()] == ["_local_scalar_dense", "copy to host"]
    assert all(line.startswith("gpu/test_simulator.py:") for _, line in counts.waits)


def test_kernel_bytes_go_to_the_calling_line_or_the_backward_node():
    x, grad = torch.ones(8, device="cuda", requires_grad=True), torch.ones(8, device="cuda")
    with simgpu.count() as counts:
        torch.autograd.grad(x.tanh(), x, grad)
    line = f"gpu/test_simulator.py:{inspect.currentframe().f_lineno - 1}"
    assert counts.kernel_bytes_by_line == {("tanh", line): 64, ("tanh_backward", "TanhBackward0"): 96}


def test_averages_and_counts_wire_bytes(ranks):
    def average():
        whole = torch.arange(4.0, device="cuda") * (1 + 2 * dist.get_rank())
        chunk, gathered = whole.new_empty(2), whole.new_empty(4)
        with simgpu.count() as counts:
            dist.reduce_scatter_single(chunk, whole, dist.ReduceOp.AVG)
            dist.all_gather_single(gathered, chunk)
            dist.all_reduce(whole, dist.ReduceOp.AVG)
        return gathered.tolist(), whole.tolist(), counts.wire_bytes

    mean, wire_bytes = [0, 2, 4, 6], {"reduce_scatter": 8, "all_gather": 8, "all_reduce": 16}
    assert ranks(2, average) == [(mean, mean, wire_bytes)] * 2


def test_all_to_all_takes_uneven_and_empty_splits(ranks):
    def exchange():
        sent, expected = [([1, 2], [1, 0]), ([0, 0], [2, 0])][dist.get_rank()]
        source = torch.arange(2.0 * sum(sent), device="cuda").view(sum(sent), 2)
        target = source.new_empty(sum(expected), 2)
        with simgpu.count() as counts:
            dist.all_to_all_single(target, source, expected, sent)
        return target.tolist(), counts.wire_bytes["all_to_all"]

    assert ranks(2, exchange) == [([[0, 1]], 16), ([[2, 3], [4, 5]], 0)]


def test_collectives_can_be_made_to_fail(ranks):
    def fail():
        with simgpu.failing_collectives(dist.DistBackendError("no shared memory")):
            dist.all_reduce(torch.ones(1, device="cuda"))

    with pytest.raises(dist.DistBackendError, match="no shared memory"):
        ranks(2, fail)


def test_stock_fsdp2_gives_one_device_s_gradients(ranks):
    def compare():
        from torch.distributed.fsdp import fully_shard

        plain, rows = nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 3)), torch.randn(6, 4)
        sharded = copy.deepcopy(plain).cuda()
        for module in (sharded[0], sharded[2], sharded):
            fully_shard(module)
        plain(rows).square().mean().backward()
        sharded(rows.chunk(2)[dist.get_rank()].cuda()).square().mean().backward()
        for found, expected in zip(sharded.parameters(), plain.parameters(), strict=True):
            torch.testing.assert_close(found.grad.full_tensor().cpu(), expected.grad)

    ranks(2, compare)


def _gradients(function, inputs, device):
    inputs = [each.detach().to(device).requires_grad_() for each in inputs]
    output = function(*inputs)
    return [each.float().cpu() for each in (output, *torch.autograd.grad(output.square().sum(), inputs))]


@pytest.mark.parametrize(
    ("kernel", "dtype", "key_heads", "tolerance"),
    [("efficient", torch.float32, 4, 1e-5), ("flash", torch.float16, 2, 1e-2)],
)
def test_attention_matches_the_cpu(kernel, dtype, key_heads, tolerance):
    def attend(*inputs):
        return nn.functional.scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True)

    torch.manual_seed(0)
    inputs = [torch.randn(2, heads, 5, 8, dtype=dtype) for heads in (4, key_heads, key_heads)]
    with simgpu.count() as counts:
        found = _gradients(attend, inputs, "cuda")
    assert counts.kernel_calls[f"_scaled_dot_product_{kernel}_attention_backward"] == 1
    torch.testing.assert_close(found, _gradients(attend, inputs, "cpu"), atol=tolerance, rtol=tolerance)


def test_lstm_matches_the_cpu():
    torch.manual_seed(0)
    lstm, inputs = nn.LSTM(3, 4), [torch.randn(5, 2, 3)]
    found, expected = (_gradients(lambda x: lstm.to(x.device)(x)[0], inputs, on) for on in ("cuda", "cpu"))
    torch.testing.assert_close(found, expected)


def test_compiled_code_matches_the_cpu():
    def block(x, weight):
        return nn.functional.silu(nn.functional.linear(x, weight)).softmax(-1)

    torch.manual_seed(0)
    inputs = [torch.randn(5, 3), torch.randn(4, 3)]
    found = _gradients(torch.compile(block, fullgraph=True), inputs, "cuda")
    torch.testing.assert_close(found, _gradients(block, inputs, "cpu"))
