"""Draws the README's chart from h100.json: `python docs/results/chart.py`."""

import json
from pathlib import Path

import matplotlib.pyplot as plt

FOLDER = Path(__file__).parent
SNAKE, GEGLU = "[32, 8192, 192], channels last", "geglu, [8192, 2 × 14336]"
GATED = "(16384, 1024, 2 × 2816), gelu_erf"
CONV = "(1, 8192, 768, 768, 11), dilation 5"
BARS = {
    "anti_alias_snake": ("anti_alias_snake", SNAKE, "forward"),
    "… with gradients": ("anti_alias_snake", SNAKE, "forward + gradient"),
    "conv1d, dilated": ("conv1d", CONV, "forward"),
    "… with its gradients": ("conv1d", CONV, "forward + gradient"),
    "BigVGAN, 112M": ("bigvgan", "112M generator, batch 1, 2048 frames", "forward"),
    "geglu": ("glu", GEGLU, "forward"),
    "… its gradient": ("glu", GEGLU, "gradient"),
    "gather's gradient": ("gather", "[32, 4096, 1024] at [32, 2048, 1]", "gradient"),
    "linear_glu": ("linear_glu", GATED, "forward"),
    "matmul, bare": ("matmul", "(4096, 4096, 4096)", "forward"),
    "add": ("add", "[8192, 14336]", "forward"),
}


def speed_up(key: tuple[str, str, str]) -> float:
    """Over the baseline, or over our own formula where that has a row and is faster."""
    rows = {
        row["route"]: row
        for row in json.loads((FOLDER / "h100.json").read_text())["results"]
        if (row["op"], row["case"], row["mode"], row["dtype"]) == (*key, "bfloat16")
    }
    kernel = rows.pop("kernel")
    return min([kernel["xla"], *(row["ours"] for row in rows.values())]) / kernel["ours"]


if __name__ == "__main__":
    figure, ax = plt.subplots(figsize=(7, 3.7), layout="constrained")
    bars = ax.barh(list(BARS), [speed_up(key) for key in BARS.values()])
    ax.bar_label(bars, fmt="{:.2f} ×", padding=3)
    ax.axvline(1, color="grey", linewidth=1, zorder=0)
    ax.margins(x=0.12)
    ax.invert_yaxis()
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_xlabel("The best plain JAX's time over jaxkern's, in bfloat16 on an H100")
    figure.savefig(FOLDER / "h100.png", dpi=110)
