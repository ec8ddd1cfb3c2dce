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

if __name__ == "__main__":
    speed_ups = {
        (row["op"], row["case"], row["mode"]): row["xla"] / row["ours"]
        for row in json.loads((FOLDER / "h100.json").read_text())["results"]
        if row["dtype"] == "bfloat16"
    }
    figure, ax = plt.subplots(figsize=(7, 3.7), layout="constrained")
    bars = ax.barh(list(BARS), [speed_ups[key] for key in BARS.values()])
    ax.bar_label(bars, fmt="{:.2f} ×", padding=3)
    ax.axvline(1, color="grey", linewidth=1, zorder=0)
    ax.margins(x=0.12)
    ax.invert_yaxis()
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_xlabel("XLA's time over jaxkern's, in bfloat16 on an H100")
    figure.savefig(FOLDER / "h100.png", dpi=110)
