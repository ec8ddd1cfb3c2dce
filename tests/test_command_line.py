import json
from dataclasses import replace

import pytest

import jaxkern
from jaxkern.__main__ import main
from jaxkern.bench import losses, runner, serving, vocoder
from jaxkern.bench.case import Case, Input
from jaxkern.bench.cases import SUITES
from support import ROOT, run_python


def test_the_bare_command_checks_every_op():
    process = run_python("-m", "jaxkern")
    assert process.returncode == 0, process.stdout + process.stderr
    assert "cpu kernels:  C++" in process.stdout
    rows = [line.split() for line in process.stdout.splitlines() if " ok " in line]
    assert [row[0] for row in rows] == [op for op, s in SUITES.items() if s.quick for _ in range(2)]


def use_cases(monkeypatch, *cases, op="anti_alias_snake"):
    suite = replace(SUITES[op], gpu=lambda: cases, cpu=lambda: cases)
    monkeypatch.setitem(SUITES, op, suite)


def test_bench_records_its_results_and_their_setting(monkeypatch, tmp_path, capsys):
    case = SUITES["anti_alias_snake"].quick("jvp")
    use_cases(monkeypatch, case)
    assert main(["bench", "anti_alias_snake", "--json", str(tmp_path / "out.json")]) == 0
    record = json.loads((tmp_path / "out.json").read_text())
    assert record["device"] and "jaxlib" in record["versions"]
    (result,) = record["results"]
    assert (result["case"], result["mode"], result["route"]) == (case.label, "jvp", "kernel")
    assert min(result["ours"], result["xla"], result["floor"]) > 0
    assert case.label in capsys.readouterr().out


@pytest.mark.parametrize("factor", [1.01, float("nan")])
def test_a_wrong_result_fails_the_command(monkeypatch, capsys, factor):
    def wrong(x, implementation):
        return x * (2 if implementation == "xla" else 2 * factor)

    use_cases(monkeypatch, Case("wrong", wrong, [Input((8,), "float32")]))
    assert main(["bench", "anti_alias_snake"]) == 1
    assert "WRONG" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bench", "conv"], "unknown op 'conv'"),
        (["bench", "--json", "no/such/dir"], "cannot write"),
    ],
)
def test_bad_arguments_fail_before_any_work(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    assert message in capsys.readouterr().err


def test_bench_bigvgan_prints_the_real_time_factor(monkeypatch, capsys):
    config = {**vocoder.SMALL, "upsample_rates": [2], "upsample_kernel_sizes": [4]}
    use_cases(monkeypatch, vocoder.generator(config, 1, 16, "float32", "forward"), op="bigvgan")
    assert main(["bench", "bigvgan"]) == 0
    assert "× real time" in capsys.readouterr().out


def test_a_platform_that_cannot_start_is_one_line():
    process = run_python("-m", "jaxkern", JAX_PLATFORMS="cuda", CUDA_VISIBLE_DEVICES="")
    assert process.returncode == 1
    assert process.stderr.splitlines()[-1].startswith(
        "jaxkern: JAX cannot start with JAX_PLATFORMS"
    )
    assert "AssertionError" not in process.stderr


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"jaxkern {jaxkern.__version__}\n"
    assert f"\n## {jaxkern.__version__}\n" in (ROOT / "docs/changelog.md").read_text()


def test_the_serving_benchmark_times_each_way_to_call(monkeypatch):
    monkeypatch.setattr(serving, "LENGTHS", [1, 2])
    monkeypatch.setattr(serving, "CHUNKS", [3])
    monkeypatch.setattr(serving, "BASELINE_LENGTHS", [1])
    monkeypatch.setattr(serving, "MIXED_FRAMES", 9)
    config = {**vocoder.SMALL, "upsample_rates": [2], "upsample_kernel_sizes": [4]}
    rows = dict(serving.rows(config, "float32"))
    assert "first call" in rows["1 frames"] and "first call" not in rows["2 frames"]
    assert "× real time" in rows["a stream's chunk of 3"]
    assert "first call" in rows["plain JAX, 1 frames"]


@pytest.mark.parametrize(("gain", "status"), [(None, 1), ("a good reason", 0)])
def test_bench_lists_where_the_default_loses(monkeypatch, capsys, gain, status):
    def function(x, implementation):
        assert implementation in (None, "xla")
        return 2 * x

    cases = [Case(name, function, [Input((8,), "float32")], gain=gain) for name in "abc"]
    use_cases(monkeypatch, *cases)
    times = iter([1.05, 2, 3, 1, 3, 3])  # b's first loss does not repeat
    monkeypatch.setattr(runner, "median_microseconds", lambda *_, **__: [1e3 * next(times), 1e3, 1])
    assert main(["bench", "anti_alias_snake", "--losses"]) == status
    summary, line = capsys.readouterr().out.splitlines()[-2:]
    assert summary.endswith("in 1 of 3 rows.")
    assert line.startswith("anti_alias_snake: c, forward, float32: 3.00 times as long")
    assert line.endswith(gain or "FOR NOTHING")


@pytest.mark.parametrize("op", ["matmul", "linear_glu", "layers", "conv1d", "conv_layers"])
def test_the_search_for_losses_adds_awkward_neighbours(op):
    rows = [(op, case) for case in SUITES[op].gpu() if case.implementation != "xla"]
    extended = losses.with_neighbours(rows, 0)
    assert extended[::2] == rows
    sizes = {
        size
        for (_, row), (_, neighbour) in zip(rows, extended[1::2], strict=True)
        for size, usual in zip(
            neighbour.inputs[0].shape[-2:], row.inputs[0].shape[-2:], strict=True
        )
        if usual >= losses.LEAST_RESIZED
    }
    assert {1 if size % 2 else size % 16 for size in sizes} == {1, 8}
    labels = [[case.label for _, case in losses.with_neighbours(rows, s)] for s in (0, 0, 1)]
    assert labels[0] == labels[1] != labels[2]


def test_a_row_of_the_formula_is_not_the_baseline_over_again():
    def function(x, implementation):
        return 2 * x

    case = Case("", function, [Input((), "float32")], baseline=lambda x: 3 * x)
    assert (case.program("xla")(1.0), case.baseline_program()(1.0)) == (2, 3)
