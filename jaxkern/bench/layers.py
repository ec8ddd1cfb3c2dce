"""Layers of real models, run with `implementation=None` to check the rule by which it chooses.

The rule is fitted to the even rows and to random shapes. The odd rows, marked "unfitted", test it.
"""

from dataclasses import replace

import jax.numpy as jnp

from jaxkern.bench.case import Case, Mode
from jaxkern.bench.products import bare, biased, gated

BF16, F32 = jnp.bfloat16, jnp.float32
SERVE: Mode = "forward"
TRAIN: Mode = "forward + gradient"

LAYERS = {
    "SmolLM2-135M gate and up, decoding": gated((8, 576, 1536), BF16, SERVE),
    "Llama 3 8B gate and up, decoding": gated((32, 4096, 14336), BF16, SERVE),
    "Llama 3 8B down, decoding": bare((16, 14336, 4096), BF16, SERVE),
    "Qwen2.5-7B down, decoding": bare((64, 18944, 3584), BF16, SERVE),
    "Llama 3 8B head, one token": bare((1, 4096, 128256), BF16, SERVE),
    "SmolLM2-135M head, one token": bare((1, 576, 49152), BF16, SERVE),
    "Qwen2.5-7B QKV, decoding": biased((128, 3584, 4608), BF16, SERVE),
    "GPT-2 QKV, decoding": biased((32, 768, 2304), BF16, SERVE),
    "Llama 3 8B QKV, short prompt": bare((512, 4096, 6144), BF16, SERVE),
    "Gemma 2 2B down, short prompt": bare((384, 9216, 2304), BF16, SERVE),
    "Gemma 2 2B gate and up": gated((2048, 2304, 9216), BF16, SERVE, "gelu_tanh"),
    "Qwen2.5-7B gate and up": gated((1024, 3584, 18944), BF16, SERVE),
    "Llama 3 8B output": bare((8192, 4096, 4096), BF16, TRAIN),
    "Llama 3.2 1B down": bare((8192, 8192, 2048), BF16, TRAIN),
    "SmolLM2-135M gate and up": gated((16384, 576, 1536), BF16, TRAIN),
    "Flan-T5 small gate and up": gated((8192, 512, 1024), BF16, TRAIN, "gelu_tanh"),
    "SmolLM2-135M down": bare((16384, 1536, 576), BF16, TRAIN),
    "Flan-T5 small down": bare((8192, 1024, 512), BF16, TRAIN),
    "GPT-2 up": biased((8192, 768, 3072), BF16, TRAIN, activation="gelu_tanh"),
    "BERT large up": biased((4096, 1024, 4096), BF16, TRAIN, activation="gelu_erf"),
    "GPT-2 head": bare((2048, 768, 50257), BF16, SERVE),
    "BERT base head": biased((4096, 768, 30522), BF16, SERVE),
    "ViT-B/16 QKV": biased((12608, 768, 2304), BF16, SERVE),
    "ViT-L/14 down": biased((8224, 4096, 1024), BF16, SERVE),
    "Whisper large up": biased((1500, 1280, 5120), BF16, SERVE, activation="gelu_erf"),
    "Whisper base up": biased((1500, 512, 2048), BF16, SERVE, activation="gelu_erf"),
    "SDXL gate and up": gated((8192, 640, 2560), BF16, SERVE, "gelu_erf"),
    "Stable Diffusion 1.5 gate and up": gated((512, 1280, 5120), BF16, SERVE, "gelu_erf"),
    "Stable Diffusion 1.5 attention output": biased((8192, 320, 320), BF16, SERVE),
    "Whisper large QKV": biased((1500, 1280, 3840), BF16, SERVE),
    "Swin-T QKV": biased((100352, 96, 288), BF16, SERVE),
    "Swin-B QKV": biased((100352, 128, 384), BF16, SERVE),
    "ConvNeXt-T up": biased((100352, 96, 384), BF16, TRAIN, activation="gelu_erf"),
    "ResNet-50 head": biased((256, 2048, 1000), BF16, TRAIN),
    "BERT base up": biased((4096, 768, 3072), F32, TRAIN, activation="gelu_erf"),
    "GPT-2 down": biased((4096, 3072, 768), F32, TRAIN),
    "DLRM top": biased((2048, 1024, 512), F32, SERVE, activation="relu"),
    "SmolLM2-135M gate and up, prompt": gated((1024, 576, 1536), F32, SERVE),
    "NeRF hidden": biased((65536, 256, 256), F32, SERVE, "highest", "relu"),
    "GPT-2 up, decoding": biased((8, 768, 3072), F32, SERVE, "highest", "gelu_tanh"),
    "MNIST classifier hidden": biased((128, 784, 512), F32, SERVE, "highest", "relu"),
    "ViT-B/16 down": biased((1576, 3072, 768), F32, TRAIN, "highest"),
    "CLIP ViT-L/14 up": biased((8224, 1024, 4096), BF16, SERVE, activation="quick_gelu"),
    "Nemotron-4 4B up": biased((2048, 3072, 9216), BF16, SERVE, activation="squared_relu"),
    "Whisper small down": biased((1500, 3072, 768), BF16, SERVE, residual=True),
    "ViT-H/14 output": biased((32896, 1280, 1280), BF16, SERVE, residual=True),
    "wav2vec2 large QKV": biased((749, 1024, 3072), BF16, SERVE),
    "DINOv2 giant QKV": biased((10960, 1536, 4608), BF16, SERVE),
    "Swin-L output": biased((25088, 384, 384), BF16, SERVE),
    "DETR up": biased((6800, 256, 2048), BF16, SERVE, activation="relu"),
}


def table() -> list[Case]:
    return [
        replace(case, label=f"{'unfitted: ' * (row % 2)}{name}, {case.label}", implementation=None)
        for row, (name, case) in enumerate(LAYERS.items())
    ]
