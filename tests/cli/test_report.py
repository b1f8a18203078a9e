"""d2-syncbn report, on folders whose scores are known."""

import csv
import json
import shutil
import statistics

import pytest
import yaml
from detectors import MetricsTrainer, StockTrainer, metrics, tiny_config, train, train_with
from detectron2.engine import DefaultTrainer
from detectron2.engine.hooks import CallbackHook

from d2_syncbn.cli import main


def stock_run(folder, seed, ap, *, steps=40, names=("cat",), **solver):
    """The two files as detectron2 writes them."""
    folder.mkdir()
    config = {"SEED": seed, "OUTPUT_DIR": str(folder), "SOLVER": {"MAX_ITER": 40, **solver}}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    rows = [{"iteration": n, "total_loss": ap / n, "lr": 0.1} for n in range(19, steps, 20)]
    rows[0]["bbox/AP"] = 99.0
    if steps == 40:
        scores = {"bbox/AP": ap, "bbox/AP50": 2 * ap, "bbox/AP75": ap / 2, "bbox/APs": 1.0}
        rows.append({"iteration": 40, **scores, **{f"bbox/AP-{name}": ap + 1 for name in names}})
    with (folder / "metrics.json").open("a") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return folder


def report(tmp_path, *runs):
    assert main(["report", *map(str, runs), "--output", str(tmp_path / "out")]) == 0
    with (tmp_path / "out/scores.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_a_row_has_the_mean_and_the_sample_deviation_of_its_seeds(tmp_path, capsys):
    values = [10.0, 14.0, 21.0]
    runs = [stock_run(tmp_path / f"a{n}", n, ap, BASE_LR=0.1) for n, ap in enumerate(values)]
    first, second = report(tmp_path, *runs, stock_run(tmp_path / "b", 0, 5.0, BASE_LR=0.2))
    assert (first["config"], first["runs"]) == ("SOLVER.BASE_LR 0.1", "3")
    assert float(first["bbox/AP50 mean"]) == 30
    assert float(first["bbox/AP sd"]) == pytest.approx(statistics.stdev(values))
    assert (second["bbox/AP75 mean"], second["bbox/AP75 sd"]) == ("2.5", "")
    assert "| bbox/AP-cat | 16.00 ± 5.57" in capsys.readouterr().out


def test_unfinished_and_repeated_runs_are_named_and_left_out(tmp_path, capsys):
    good = stock_run(tmp_path / "good", 1, 10.0)
    again = stock_run(tmp_path / "again", 1, 12.0)
    short = stock_run(tmp_path / "short", 2, 30.0, steps=20)
    restarted = stock_run(tmp_path / "restarted", 3, 40.0)
    with (restarted / "metrics.json").open("a") as file:
        file.write('{"iteration": 19, "total_loss": 7}\n')
    [row] = report(tmp_path, good, again, short, restarted)
    assert (row["runs"], row["bbox/AP mean"]) == ("1", "10.0")
    printed = capsys.readouterr().out
    assert "again is left out: it has the seed" in printed
    assert printed.count("it is unfinished, at iteration 20 of 40") == 2


def test_a_number_in_quotes_is_a_number(tmp_path, capsys):
    quoted = stock_run(tmp_path / "quoted", 1, 10, MAX_ITER="40")
    config = quoted / "config.yaml"
    config.write_text(config.read_text().replace("SEED: 1", "SEED: '1'"))
    report(tmp_path, quoted, stock_run(tmp_path / "plain", 1, 20))
    assert "plain is left out: it has the seed of" in capsys.readouterr().out


def test_drawn_seeds_are_samples_unless_a_run_is_a_copy(tmp_path):
    runs = [stock_run(tmp_path / str(ap), -1, ap) for ap in (10.0, 20.0)]
    [row] = report(tmp_path, *runs, shutil.copytree(runs[0], tmp_path / "copy"))
    assert row["runs"] == "2"


def test_no_code_runs_and_names_stay_text(tmp_path):
    name = r"$\x{$|<b>_"
    runs = [
        stock_run(tmp_path / str(n), 0, 9.0, names=[name], **{"A": f"{name}{n}"}) for n in (1, 2)
    ]
    for number, run in enumerate(runs):
        with (run / "config.yaml").open("a") as file:
            file.write(f"'=X': !!python/object/apply:os.mkdir ['{tmp_path}/ran{number}']\n")
    report(tmp_path, *runs)
    assert not list(tmp_path.glob("ran*"))
    assert r"AP-\$\\x{\$\|\<b\>\_" in (tmp_path / "out/report.md").read_text()
    latex = r"AP-\$\textbackslash{}x\{\$\textbar{}\textless{}b\textgreater{}\_"
    assert latex in (tmp_path / "out/classes.tex").read_text()


def test_a_name_that_starts_like_a_formula_stays_text(tmp_path):
    runs = [stock_run(tmp_path / str(n), 0, 9.0) for n in (1, 2)]
    for run in runs:
        (run / "config.yaml").write_text(f"'=X': {run.name}\nSOLVER: {{MAX_ITER: 40}}")
    assert [row["config"] for row in report(tmp_path, *runs)] == ["'=X 1", "'=X 2"]


def test_our_runs_share_a_row_only_on_the_same_data(shapes, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "data")
    folders = [tmp_path / str(seed) for seed in range(3)]
    for seed, folder in enumerate(folders):
        if seed == 2:
            (data / "ImageSets/Main/test.txt").write_text("test_0000\ntest_0003\n")
        train(tiny_config(data, folder, "SEED", seed), False, MetricsTrainer)
    first, second = report(tmp_path, *folders)
    assert [first["runs"], second["runs"]] == ["2", "1"]
    assert "test images" in second["config"]
    assert float(second["bbox/AP50 mean"]) == metrics(folders[2])["bbox/AP50"]


def test_without_a_finished_run_nothing_is_written(tmp_path, capsys):
    assert main(["report", str(tmp_path), "--output", str(tmp_path / "out")]) == 1
    assert "no config.yaml" in capsys.readouterr().err


def test_a_real_stock_run_and_one_that_stopped_early_count(shapes, tmp_path):
    class Stock(StockTrainer):
        build_writers = DefaultTrainer.build_writers

    cfg = tiny_config(shapes, tmp_path / "stock", "TEST.PRECISE_BN.ENABLED", False)
    (tmp_path / "stock").mkdir()
    (tmp_path / "stock/config.yaml").write_text(cfg.dump())
    train(cfg, False, Stock)
    options = ("SOLVER.MAX_ITER", 9, "TEST.EVAL_PERIOD", 1)
    stop = CallbackHook(after_step=lambda trainer: trainer.iter == 1 and trainer.request_stop())
    train_with([stop], tiny_config(shapes, tmp_path / "stopped", *options), MetricsTrainer)
    rows = report(tmp_path, tmp_path / "stock", tmp_path / "stopped")
    assert [row["iterations"] for row in rows] == ["2", "2"]
