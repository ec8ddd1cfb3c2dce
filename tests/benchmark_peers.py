"""Times torch eager, `torch.compile` and Liger beside jaxkern on one GPU, and prints a table.

Needs a CUDA build of torch, and liger-kernel.
"""

import os
from dataclasses import dataclass
from functools import partial

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import jax.numpy as jnp
import torch
from alias_free_torch import Activation1d
from liger_kernel.ops.geglu import LigerGELUMulFunction
from torch.nn.functional import gelu

import jaxkern
from torch_timer import median_microseconds


@dataclass
class Contest:
    label: str
    shapes: list[tuple[int, ...]]
    dtype: torch.dtype
    ours: object
    theirs: object
    liger: object = None


class Snake(torch.nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.filters = Activation1d(None).to("cuda", dtype)

    def forward(self, x, alpha, beta):
        u = self.filters.upsample(x)
        v = u + (alpha.exp()[:, None] * u).sin() ** 2 / (beta.exp()[:, None] + 1e-9)
        return self.filters.downsample(v)


def contests():
    for dtype in (torch.float32, torch.bfloat16):
        yield Contest(
            "anti_alias_snake, [32, 192, 8192]",
            [(32, 192, 8192), (192,), (192,)],
            dtype,
            partial(jaxkern.anti_alias_snake, log_scale=True, channel_axis=-2),
            Snake(dtype),
        )
    yield Contest(
        "geglu, tanh form, two of [8192, 14336]",
        [(8192, 14336)] * 2,
        torch.bfloat16,
        lambda x, gate: jaxkern.geglu(x, gate=gate, approximate=True),
        lambda x, gate: x * gelu(gate, approximate="tanh"),
        lambda x, gate: LigerGELUMulFunction.apply(gate, x),
    )
    yield Contest(
        "linear_glu, tanh form, (16384, 1024, 2 × 2816)",
        [(16384, 1024), (1024, 2816), (1024, 2816)],
        torch.bfloat16,
        lambda x, w, g: jaxkern.linear_glu(x, w, w_gate=g, activation="gelu_tanh"),
        lambda x, w, g: x @ w * gelu(x @ g, approximate="tanh"),
        lambda x, w, g: LigerGELUMulFunction.apply(x @ g, x @ w),
    )


def to_jax(tensor):
    return jnp.array(jnp.from_dlpack(tensor.detach()), copy=True)


def prepare(contest, with_gradient):
    """Each entrant as a function of nothing, compiled, and checked against ours."""
    tensors = [(0.3 * torch.randn(s, device="cuda")).to(contest.dtype) for s in contest.shapes]
    cotangent = torch.randn_like(expected := contest.theirs(*tensors))
    arrays = list(map(to_jax, [cotangent, *tensors]))

    @jax.jit
    def ours(cotangent, *arrays):
        y, pull = jax.vjp(contest.ours, *arrays)
        return (y, *pull(cotangent)) if with_gradient else (y,)

    def entrant(f):
        # Copies of its own, because Liger's backward pass writes over its inputs.
        own = [tensor.clone().requires_grad_(with_gradient) for tensor in tensors]
        return lambda: torch.autograd.grad(f(*own), own, cotangent) if with_gradient else f(*own)

    expected = to_jax(expected.float())
    assert abs(ours(*arrays)[0] - expected).max() <= 0.03 * abs(expected).max()
    peers = [contest.theirs, torch.compile(contest.theirs, dynamic=False), contest.liger]
    return [
        lambda: jax.block_until_ready(ours(*arrays)),
        *(entrant(f) for f in peers if f is not None),
    ]


def report(rows):
    print(f"# Peers on an {torch.cuda.get_device_name()}\n")
    print("Printed by `tests/benchmark_peers.py`; see [the method](../speed.md#peers).")
    print(f"Times are in µs, with jax {jax.__version__} and torch {torch.__version__}.\n")
    print("| case | pass | dtype | jaxkern | torch eager | torch.compile | Liger |")
    print("| --- | --- | --- | --: | --: | --: | --: |")
    for contest, with_gradient, entrants in rows:
        times = [f"{time:.0f}" for time in median_microseconds(entrants)]
        mode = "forward + gradient" if with_gradient else "forward"
        cells = [contest.label, mode, str(contest.dtype).removeprefix("torch."), *times, ""]
        print(f"| {' | '.join(cells[:7])} |")


def prepare_all():
    return [(c, flag, prepare(c, flag)) for c in contests() for flag in (False, True)]


if __name__ == "__main__":
    report(prepare_all())
