"""Times torch's cuDNN convolutions beside our kernels and our formula, and prints a table.

Needs a CUDA build of torch. torch has its own layout, no bias, and `cudnn.benchmark` on.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import torch

from jaxkern.bench import convolutions
from jaxkern.bench.case import TRAINING
from torch_timer import median_microseconds

torch.backends.cudnn.benchmark = True


def ours(layer, dtype, mode):
    """Functions of nothing: the default and, for a tuned layer, the formula."""
    case = convolutions.case(layer, dtype, mode)
    arguments = [argument.sample(seed) for seed, argument in enumerate(case.arguments())]
    implementations = [None, "xla"] if layer in convolutions.TUNED else [None]
    programs = [case.program(each).lower(*case.structs()).compile() for each in implementations]
    return [lambda f=f: jax.block_until_ready(f(*arguments)) for f in programs]


def theirs(layer, dtype, mode):
    draw = partial(torch.randn, device="cuda", dtype=getattr(torch, dtype))
    sides = [layer.outputs, layer.inputs]
    f = partial(torch.conv1d, stride=layer.stride, dilation=layer.dilation)
    if layer.upsampling > 1:
        sides, f = sides[::-1], partial(torch.conv_transpose1d, stride=layer.upsampling)
    shapes = (layer.batch, layer.inputs, layer.steps), (*sides, layer.taps)
    operands = [draw(shape, requires_grad=mode != "forward") for shape in shapes]
    forward = partial(f, *operands, padding=layer.padding)
    cotangent = draw(forward().shape)
    return (
        forward
        if mode == "forward"
        else lambda: torch.autograd.grad(forward(), operands, cotangent)
    )


if __name__ == "__main__":
    dtypes = "bfloat16", "float32"
    rows = [
        (layer, dtype, mode)
        for layers, modes in (
            (convolutions.TUNED, TRAINING),
            (convolutions.HELD_BACK + convolutions.FITTED, TRAINING[1:]),
        )
        for dtype, mode, layer in product(dtypes, modes, layers)
    ]
    with ThreadPoolExecutor() as pool:
        compiled = list(pool.map(lambda row: ours(*row), rows))
    print(f"# Convolutions beside torch on an {torch.cuda.get_device_name()}\n")
    print("Printed by `tests/benchmark_convolutions.py`; see [the method](../speed.md#peers).")
    print(f"Times are in µs, with jax {jax.__version__} and torch {torch.__version__}.\n")
    print("| case | pass | dtype | torch | jaxkern | its formula |")
    print("| --- | --- | --- | --: | --: | --: |")
    for (layer, dtype, mode), entrants in zip(rows, compiled, strict=True):
        times = median_microseconds([theirs(layer, dtype, mode), *entrants])
        cells = [layer.label, mode, dtype, *(f"{time:.0f}" for time in times), ""][:6]
        print(f"| {' | '.join(cells)} |")
