"""Statistics over two processes equal those of one process with all the data."""

import os

import pytest
import torch
import torch.distributed as dist

import ritorno.frontend as rf
from ritorno import Dim
from tests.support.ranks import LOOPBACK, start_fork_server

LENGTHS = torch.tensor([5, 2, 3, 1], dtype=torch.int32)


def run_batch_norm(rows):
    batch, features = Dim(len(LENGTHS[rows])), Dim(3)
    time = Dim(rf.convert_to_tensor(LENGTHS[rows], dims=[batch]), capacity=5)
    raw = torch.randn(4, 5, 3, generator=torch.Generator().manual_seed(0))[rows].requires_grad_()
    x, norm = rf.convert_to_tensor(raw, dims=[batch, time, features]), rf.BatchNorm(features, distributed=True)
    rf.init_train_step_run_ctx(train_flag=True)
    y = norm(x).copy_masked(0).raw_tensor
    y.pow(3).sum().backward()
    largest = rf.reduce(x, mode="max", axis=[batch, time], distributed=True)
    return [y.detach(), raw.grad], [norm.running_variance.raw_tensor, largest.raw_tensor.detach()]


def run_rank(rank, folder):
    os.environ.update(LOOPBACK)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.save(run_batch_norm(slice(2 * rank, 2 * rank + 2)), folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.slow
def test_batch_norm_over_two_ranks(tmp_path):
    start_fork_server()
    torch.multiprocessing.start_processes(run_rank, (tmp_path,), nprocs=2, start_method="forkserver")
    (first, statistics), (second, same_statistics) = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    by_row, expected_statistics = run_batch_norm(slice(None))
    torch.testing.assert_close([torch.cat(halves) for halves in zip(first, second, strict=True)], by_row)
    torch.testing.assert_close([statistics, same_statistics], [expected_statistics] * 2)
