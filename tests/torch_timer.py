"""Kernel times by CUPTI, through torch's profiler, which sees both torch and JAX."""

import statistics

import torch

from jaxkern.bench.timer import CALLS_PER_ROUND, ROUNDS


def median_microseconds(entrants):
    """For functions of nothing, over interleaved rounds."""
    for run in entrants:
        run()
    rounds = [list(map(mean_microseconds, entrants)) for _ in range(ROUNDS)]
    return [statistics.median(each) for each in zip(*rounds, strict=True)]


def mean_microseconds(run):
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(CALLS_PER_ROUND):
            run()
        torch.cuda.synchronize()
    on_device = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    return sum(event.device_time for event in on_device) / CALLS_PER_ROUND
