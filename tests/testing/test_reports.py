import pytest
import torch

import torch_tiles as tt


def test_a_report_prints_and_saves_each_result(tmp_path, capsys):
    benchmark = tt.testing.Benchmark(
        ["m", "n"], [2, (3, 4)], "power", [1, 2], ["plain", "square"], "area", {"unit": 0.5}
    )

    @tt.testing.perf_report(benchmark)
    def area(m, n, power, unit):
        return (m * n) ** power * unit if power == 1 else ((m * n) ** power * unit, 0, 100)

    area.run(print_data=True, save_path=tmp_path / "new", diff_col=True, save_precision=1)
    expected = [
        ["m", "n", "plain", "square", "Diff"],
        ["2", "2", "2.0", "8.0", "6.0"],
        ["3", "4", "6.0", "72.0", "66.0"],
    ]
    assert [line.split() for line in capsys.readouterr().out.splitlines()] == [["area:"], *expected]
    assert [line.split(",") for line in (tmp_path / "new" / "area.csv").read_text().splitlines()] == expected
    assert (tmp_path / "new" / "area.png").read_bytes().startswith(b"\x89PNG")
    benchmark.x_vals = [(1, 2, 3)]
    with pytest.raises(ValueError, match="x_names has 2 names"):
        area.run()


def test_a_graphs_replays_give_the_time_of_one_call(gpu):
    x = torch.zeros(2**28, device=gpu)
    low, high = tt.testing.do_bench_cudagraph(x.neg_, quantiles=[0, 1])
    assert 2 * x.nbytes / 20e9 < low <= high  # no memory moves 20 TB/s
