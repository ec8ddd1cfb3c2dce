"""Handlers called directly, as an exported program can: a bad call is an error, never a crash.

.ci/sanitize also runs these, to show that no call touches memory out of bounds.
"""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache

import jax
import numpy as np
import pytest
from jax.extend.mlir import ir

import naive
from jaxkern._core.library import BINARIES
from jaxkern._core.manifest import Target
from joint_layers import JOINT_ROWS
from op_table import ROWS
from streams import STREAM_ROWS
from subject import every_pass, stored_arrays
from support import PLATFORM, assert_close, lower_for

Type = jax.ShapeDtypeStruct
DTYPES = {
    "f32": "float32",
    "f16": "float16",
    "i32": "int32",
    "ui8": "uint8",
    "complex<f32>": "complex64",
}
ERRORS = (jax.errors.JaxRuntimeError, ValueError)


@dataclass(frozen=True)
class Call:
    kernel: str
    operands: list
    results: list
    attributes: dict
    aliases: tuple = ()

    def __call__(self, *arrays):
        arrays = arrays or [np.ones(t.shape, t.dtype) for t in self.operands]
        name, aliases = Target(self.kernel).full_name(), dict(self.aliases)
        call = jax.ffi.ffi_call(name, self.results, input_output_aliases=aliases)
        return jax.device_get(call(*arrays, **self.attributes))

    def with_attribute(self, name, value):
        attributes = {**self.attributes, name: value}
        return replace(self, attributes={k: v for k, v in attributes.items() if v is not None})

    def error(self):
        try:
            self()
        except ERRORS as error:
            assert f"jaxkern {self.kernel}: " in str(error)
            return str(error)


def from_mlir(operation):
    def types(values):
        return [Type(tuple(v.type.shape), DTYPES[str(v.type.element_type)]) for v in values]

    def plain(attribute):
        if isinstance(attribute, ir.BoolAttr | ir.StringAttr):
            return attribute.value
        if isinstance(attribute, ir.IntegerAttr):
            return np.int64(attribute.value)
        if isinstance(attribute, ir.FloatAttr):
            return np.float32(attribute.value)
        return np.array(list(attribute), np.int64 if "i64" in str(attribute) else np.float32)

    kernel = operation.attributes["call_target_name"].value[len("jaxkern_") : -len("_v1")]
    attributes = {a.name: plain(a.attr) for a in operation.attributes["mhlo.backend_config"]}
    return Call(kernel, types(operation.operands), types(operation.results), attributes)


def calls_of(rows):
    calls = []

    def visit(operation):
        if operation.name == "stablehlo.custom_call":
            calls.append(from_mlir(operation))
        return ir.WalkResult.ADVANCE

    for row in rows:
        with naive.kernels_on_this_platform():
            f = every_pass(row, row.implementation_on("cuda"))
            module = lower_for(PLATFORM, f, *stored_arrays(row)).compiler_ir()
        module.operation.walk(visit)
    return calls


@cache
def valid_calls():
    """Each kernel's calls in the op table, with the most buffers first. Those of several members
    are apart, as "members"."""
    calls = calls_of(ROWS + JOINT_ROWS)
    calls.sort(key=lambda call: -len(call.operands) - len(call.results))
    by_kernel = defaultdict(list)
    for call in calls:
        by_kernel["members" if "members" in call.attributes else call.kernel].append(call)
    return by_kernel


GPU_ONLY = {
    "matmul",
    "matmul_shared",
    "biased_activation_cotangent",
    "conv1d",
    "conv1d_weight_gradient",
    "depthwise_conv1d",
    "depthwise_conv1d_cotangent",
    "residual_unit",
    "move_taps",
    "snake_conv1d",
    "anti_alias_snake_conv1d",
    "stft",
    "stft_transpose",
    "spectrogram",
    "spectrogram_cotangent",
}
OF_STREAMS = {"join_history", "filter_history", "ring_attention", "window_snake"}


@pytest.fixture(params=sorted(BINARIES[PLATFORM].kernels - OF_STREAMS | GPU_ONLY))
def call(request):
    return valid_calls()[request.param][0]


def with_each_buffer(call, change):
    for group in ("operands", "results"):
        buffers = getattr(call, group)
        for index, buffer in enumerate(buffers):
            changed = [*buffers[:index], *change(buffer), *buffers[index + 1 :]]
            yield (group, index - len(buffers)), replace(call, **{group: changed})


def accepted(calls):
    """XLA drops a call that has nothing to write."""
    return {
        place for place, call in calls if any(r.size for r in call.results) and not call.error()
    }


def test_the_unchanged_call_runs(call):
    assert not call.error()


WORKSPACE = {("results", -1)}
CAN_DO_WITHOUT = ["matmul", "scatter_add", "conv1d_weight_gradient"]
ANY_SHAPE = dict.fromkeys(
    [
        *CAN_DO_WITHOUT,
        "biased_activation_cotangent",
        "depthwise_conv1d",
        "depthwise_conv1d_cotangent",
    ],
    WORKSPACE,
)


def test_a_buffer_too_few_or_too_many(call):
    optional = WORKSPACE if call.kernel in CAN_DO_WITHOUT else set()
    assert accepted(with_each_buffer(call, lambda _: [])) <= optional
    assert replace(call, operands=call.operands * 2).error()
    assert replace(call, results=call.results * 3).error()


@pytest.mark.parametrize("dtype", ["int8", "complex64"])
def test_a_buffer_of_another_dtype(call, dtype):
    calls = with_each_buffer(
        call, lambda b: [Type(b.shape, "uint16" if b.dtype == dtype else dtype)]
    )
    if (call.kernel, dtype) == ("stack", "int8"):  # which converts its parts
        assert accepted(calls) <= {("operands", -3), ("operands", -2)}
    else:
        assert not accepted(calls)


RESHAPES = {
    "scalar": lambda shape: (),
    "longer": lambda shape: (*shape[:-1], 7 * shape[-1]),
    "more rows": lambda shape: (7 * shape[0], *shape[1:]),
    "empty": lambda shape: (*shape[:-1], 0),
}
FREE_ROWS = {
    "matmul_shared": {("results", -1)},  # the batch, since both operands are shared
    "conv1d": {("operands", -3)},  # the taps
    "depthwise_conv1d": {("operands", -3)},
    "conv1d_weight_gradient": {("results", -3)},
    "snake_conv1d": {("operands", -4)},
    "residual_unit": {("operands", -12)},
}


@pytest.mark.parametrize("reshape", RESHAPES)
def test_a_buffer_of_another_shape(call, reshape):
    calls = with_each_buffer(call, lambda b: [Type(RESHAPES[reshape](b.shape), b.dtype)])
    free = FREE_ROWS.get(call.kernel, set()) if reshape == "more rows" else set()
    if (call.kernel, reshape) == ("stft_transpose", "longer"):
        free = {("results", -1)}  # `istft` takes any length
    if "second.bias_part" in call.attributes and reshape == "longer":
        free = {("operands", -6)}  # the buffer that the bias is a part of
    assert accepted(calls) <= free | ANY_SHAPE.get(call.kernel, set())


def test_an_attribute_that_is_missing_or_of_another_type(call):
    later = {"residual", "limit", "value_offset", "has_addend"}  # which stored exports lack
    later |= (
        {
            "has_lengths",
            "has_input_lengths",
            "input_activation",
            "addends",
            "scale",
            "groups",
            "bias_period",
            "bias_part",
        }
        if "conv1d" in call.kernel or call.kernel == "residual_unit"
        else set()
    )
    unread = set() if call.attributes.get("packed", True) else {"gate_first"}
    for name in call.attributes.keys() - unread:
        other = np.int64(7) if isinstance(call.attributes[name], np.float32) else np.float32(0.5)
        for value in (None, other)[name.removeprefix("second.") in later :]:
            assert name in call.with_attribute(name, value).error()


def strange_values(value):
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, str):
        return ["", "none", "first", "separate", "absent"]
    if isinstance(value, np.ndarray):
        return [value[:1], np.tile(value, 100), -value - 1]
    return np.int64([0, -1, -2, 1, 2**31, 2**32 + 2, -(2**63), 2**63 - 1])


def test_attributes_with_strange_values(call):
    """Some of these make another valid call, so this looks for crashes."""
    for name, value in {**call.attributes, "axis_shown_last": np.int64(0)}.items():
        errors = [call.with_attribute(name, v).error() for v in strange_values(value)]
        assert any(errors) or isinstance(value, bool)


def test_a_wrong_count_of_members():
    calls = valid_calls()["members"]
    assert len({call.kernel for call in calls}) == 4
    for call in calls:
        assert not call.error()
        for count in np.int64([0, 1, 3, 4, 2**32 + 2]):
            assert call.with_attribute("members", count).error()


@cache
def stream_calls():
    return calls_of(STREAM_ROWS)


@pytest.mark.parametrize("kernel", sorted(OF_STREAMS - {"window_snake"}))
def test_a_call_stays_within_its_slot(kernel):
    call = next(
        c for c in stream_calls() if c.kernel == kernel and not c.attributes.get("in_place")
    )
    assert "in place" in call.error()
    call = replace(call, aliases=((1, 1),))
    assert not call.error()
    for name in "offset", "kept", "advance", "reading":
        for value in np.int64([-1, call.operands[1].shape[1] + 1, 2**32 + 1, 2**63 - 1]):
            assert name in call.with_attribute(name, value).error()
    for reshape in RESHAPES.values():
        calls = with_each_buffer(call, lambda b, f=reshape: [Type(f(b.shape), b.dtype)])
        unaliased = ((place, c) for place, c in calls if c.operands[1] == c.results[1])
        assert accepted(unaliased) <= {("operands", 2 - len(call.operands))}  # a longer clock


@pytest.mark.parametrize("name", ["first", "reading"])
def test_the_snake_stays_within_its_window(name):
    call = next(call for call in stream_calls() if call.kernel == "window_snake")
    assert not call.error()
    for value in np.int64([-1, call.operands[name == "reading"].shape[1] - 1, 2**32 + 5]):
        assert call.with_attribute(name, value).error()


@pytest.mark.parametrize("name", ["y_part", "residual_part_0", "beta_part", "bias_part"])
def test_a_part_must_lie_within_its_buffer(name):
    call = next(
        call for call in stream_calls() if name in call.attributes and "conv" in call.kernel
    )
    offset, lines, columns = call.attributes[name]
    assert not call.error()
    for part in (-8, lines, columns), (offset + 2**20, lines, columns), (0, 2**62, 4), (0, lines):
        assert name in call.with_attribute(name, np.int64(part)).error()


X, ALPHA = np.ones((6, 2), np.float32), np.float32([[1, 2]])
TAPS = np.full(12, 1 / 12, np.float32)
SNAKE = Call(
    "anti_alias_snake",
    [Type(a.shape, a.dtype) for a in (X, ALPHA, ALPHA)],
    [Type(X.shape, X.dtype)],
    {"axis": np.int64(-2), "log_scale": False, "has_lengths": False}
    | {"up_ratio": np.int64(2), "down_ratio": np.int64(2), "up_filter": TAPS, "down_filter": TAPS},
)
INTEGERS = [Type(operand.shape, "int32") for operand in SNAKE.operands]


def test_a_direct_call_gives_the_value():
    assert_close(SNAKE(X, ALPHA, ALPHA), X + np.sin(ALPHA) ** 2 / ALPHA)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (replace(SNAKE, operands=SNAKE.operands[:2]), "operand beta is missing"),
        (
            replace(SNAKE, operands=SNAKE.operands * 2),
            "got 6 operands and 1 results, expected 3 and 1",
        ),
        (replace(SNAKE, operands=SNAKE.results * 3), "alpha has shape [6, 2], expected [1, 2]"),
        (replace(SNAKE, results=[Type(X.shape, "int32")]), "y has dtype int32, expected float32"),
        (
            replace(SNAKE, operands=[*SNAKE.operands[:2], INTEGERS[2]]),
            "beta has dtype int32, expected float32",
        ),
        (replace(SNAKE, results=[Type((5, 2), X.dtype)]), "y has shape [5, 2]"),
        (
            replace(SNAKE, operands=[INTEGERS[0], *SNAKE.operands[1:]], results=INTEGERS[:1]),
            "got int32",
        ),
        (SNAKE.with_attribute("log_scale", None), "attribute log_scale is missing"),
        (SNAKE.with_attribute("axis", np.int64(-3)), "has no axis -3"),
        (SNAKE.with_attribute("up_filter", TAPS[:3]), "up_filter has 3 taps"),
        (SNAKE.with_attribute("down_ratio", np.int64(0)), "down_ratio is 0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_error_says_what_is_wrong(bad, message):
    assert message in bad.error()
