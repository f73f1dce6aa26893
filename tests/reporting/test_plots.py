import html
import itertools
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from matplotlib.text import Text
from scipy.stats import binomtest

import harness
from harness.views.charts import fonts
from harness.views.charts.base import ChartFigure, short_labels
from harness.views.charts.heat_maps import heat_map
from harness.views.charts.plot_options import PlotOptions
from tests.driving import write_prompts
from tests.internals import charts_of, curves, display_tables, headline

KEYS = ["sampling.temperature", "sampling.min_p", "sampling.repetition_penalty"]
SUBJECTS = [f"high_school_subject_number_{n}_and_history" for n in range(14)]


def is_even(answer):
    return sum(answer.response_ids) % 2 == 0


def sweep_into(folder, tiny_folder, *overrides):
    fixed = ["model.device=cpu", "runner.report=false", "sampling.max_new_tokens=3", f"out={folder / 'out'}"]
    return harness.run([f"model.name={tiny_folder}", *fixed, *overrides])


@pytest.fixture(scope="module")
def sampled(tiny_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sampled")
    records = [{"prompt": f"Say {n}.", "category": subject, "level": n % 2} for n, subject in enumerate(SUBJECTS)]
    swept = [f"{key}={values}" for key, values in zip(KEYS, ("0,0.7,1.5", "0,0.1", "1,1.3"), strict=True)]
    prompts = f"prompts.path={write_prompts(folder / 'p.jsonl', *records)}"
    return sweep_into(folder, tiny_folder, prompts, *swept, "seed=0,1", f"metrics={__name__}.is_even")


def drawn(chart):
    """The points of each named line, by the title of its panel and its label."""
    return {
        (axes.get_title("left"), line.get_label()): line.get_xydata()
        for axes in ChartFigure(chart).axes
        for line in axes.lines
        if line.get_gid() == "named"
    }


def chart_named(results, name):
    (chart,) = (chart for chart in charts_of(results) if chart.name == name)
    return chart


def test_a_plot_pools_seeds_and_gives_every_other_swept_key_a_panel(sampled, cli, tmp_path):
    file = tmp_path / "figures" / "even.svg"
    status, output, notes = cli(
        "plot", sampled.path, "--x", "temperature", "--y", "is_even", "--hue", "min_p", "--to", file
    )
    assert (status, output.split(), "<svg" in file.read_text()) == (0, [str(file), str(file.with_suffix(".csv"))], True)
    assert "The panels differ in sampling.repetition_penalty." in " ".join(notes.split())
    data = pd.read_csv(file.with_suffix(".csv")).fillna({"sampling.min_p": -1}).set_index(KEYS).sort_index()
    turns = sampled.turns.assign(**{KEYS[1]: sampled.turns[KEYS[1]].fillna(-1)})
    means = turns.groupby(KEYS)["is_even"].mean()
    assert (list(data.index), list(data["is_even"])) == (list(means.index), pytest.approx(list(means)))
    assert data["observations"].tolist() == [14] * 2 + [28] * 8
    greedy = data.iloc[0]
    wilson = binomtest(round(14 * greedy["is_even"]), 14).proportion_ci(method="wilson")
    assert (greedy["is_even_low"], greedy["is_even_high"]) == pytest.approx(wilson)

    lines = drawn(curves(sampled, "temperature", "is_even", "min_p"))
    for penalty, min_p in itertools.product((1.0, 1.3), (0.0, 0.1)):
        wanted = [[heat, 100 * means[heat, min_p if heat else -1, penalty]] for heat in (0, 0.7, 1.5)]
        assert lines[f"repetition_penalty={penalty}", str(min_p)] == pytest.approx(np.array(wanted))


def test_a_single_line_has_no_legend(run):
    results = run("prompts=sums", "prompts.limit=2", "sampling.temperature=0.5,1", "sampling.max_new_tokens=2")
    assert results.figures["metric_by_key"].legends == []


def test_a_field_of_the_prompts_can_be_an_axis(sampled, tmp_path):
    _, file = harness.plot(sampled.path, x="meta.level", y="length", hue="temperature", to=tmp_path / "a.png")
    data = pd.read_csv(file).query("`sampling.temperature` == 1.5").set_index(["meta.level", *KEYS[1:]]).sort_index()
    means = sampled.turns.query("`sampling.temperature` == 1.5").groupby(["meta.level", *KEYS[1:]])["length"].mean()
    assert data["length"].to_dict() == pytest.approx(means.to_dict())


def test_a_line_runs_along_the_budget_where_the_axis_is_a_figure_of_the_runs(budgets):
    lines = drawn(curves(budgets, "cache_bytes", "kl", "cache"))
    rows = budgets.comparison.merge(budgets.summary[["run_id", "cache_bytes"]]).query("cache == 'h2o'")
    assert lines["", "h2o"] == pytest.approx(np.column_stack([rows["cache_bytes"] / 1e6, rows["kl"]]))


def test_two_figures_of_a_speed_run_are_paired_at_each_context_length(run):
    results = run("task=speed", "task.lengths=[16,32,64]", "task.repeats=1", "sampling.max_new_tokens=3")
    columns = ["context_tokens", "cache_bytes", "token_s"]
    data = curves(results, "cache_bytes", "token_s").data
    assert data[columns].to_numpy(float) == pytest.approx(results.speed[columns].to_numpy(float))
    times = ["context_tokens", "ttft_s", "token_s"]
    data = curves(results, "token_s", "ttft_s").data
    assert data.sort_values("context_tokens")[times].to_numpy(float) == pytest.approx(
        results.speed[times].to_numpy(float)
    )
    with pytest.raises(harness.InputError, match="decode_tokens_per_s mixes the context lengths"):
        curves(results, "cache", "decode_tokens_per_s")


def test_kl_by_a_field_of_the_turns_is_weighted_by_tokens(budgets, tmp_path):
    _, file = harness.plot(budgets.path, x="turn", y="kl", hue="budget", to=tmp_path / "a.pdf")
    data = pd.read_csv(file).set_index(["cache", "cache.budget", "turn"])["kl"]
    for place, turns in budgets.paired_turns.groupby(["cache", "cache.budget", "turn"]):
        assert data[place] == pytest.approx(np.average(turns["kl"], weights=turns["paired_tokens"]))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"x": "temprature"}, "Did you mean"),
        ({"y": "is_evn"}, "Did you mean is_even"),
        ({"y": "response"}, "does not hold numbers"),
        ({"y": "kl"}, "No finished run has a value of kl"),
        ({"y": "latency_s_p50"}, "shared batches"),
        ({"y": "weights_bytes", "hue": "category"}, "one value for each run"),
        ({"hue": "sampling.temperature"}, "named twice"),
        ({"facet": "category"}, "56 panels, and the limit is 24"),
        ({"log": "x"}, "--log x needs values above 0, and temperature has 0"),
        ({"log": "x", "x": "setting"}, "--log x needs numbers, and setting has names"),
        ({"log": ["y"], "y": "evicted_tokens"}, "--log y needs values above 0, and evicted_tokens has 0"),
        ({"log": "xy"}, "--log takes x or y"),
        ({"title": 3}, "--title takes text"),
        ({"xlabel": "a" * 201}, "--xlabel is too long"),
        ({"ylabel": "a\udcff"}, "cannot be drawn"),
        ({"to": "a.jpg"}, "must end in .pdf, .svg or .png"),
        ({"to": "mine.png"}, "mine.csv, which is no plot's data"),
    ],
)
def test_a_plot_that_cannot_be_drawn_is_refused_and_writes_nothing(sampled, tmp_path, monkeypatch, options, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.csv").write_text("prompt\nHello\n")
    with pytest.raises(harness.InputError, match=cause):
        harness.plot(sampled.path, **({"x": "temperature", "y": "is_even", "to": "a.png"} | options))
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("mine.csv", "prompt\nHello\n")]


def test_a_pivoted_table_has_the_comparisons_figures_and_bold_only_for_a_clear_best(budgets, cli, tmp_path):
    table = ["--rows", "cache", "--columns", "budget", "--metric", "kl"]
    assert cli("export", budgets.path, "--format", "markdown", *table, "--to", tmp_path / "t.md")[0] == 0
    lines = [line.strip("| ").split(" | ") for line in (tmp_path / "t.md").read_text().splitlines() if line[:1] == "|"]
    assert lines[0] == ["cache", "budget=8", "budget=12", "budget=16", "budget=24"]
    wanted = budgets.comparison.pivot_table("kl", "cache", "cache.budget", sort=False)
    cells = pd.DataFrame(
        [[cell.split()[0] for cell in line[1:]] for line in lines[2:]], [line[0] for line in lines[2:]]
    )
    numbers = cells.map(lambda cell: float(cell.strip("*")))
    assert (list(cells.index), numbers.to_numpy()) == (list(wanted.index), pytest.approx(wanted.to_numpy(), rel=0.05))
    low, high = (
        budgets.comparison.pivot_table(end, "cache", "cache.budget", sort=False) for end in ("kl_low", "kl_high")
    )
    is_clear = high.apply(lambda ends: [ends[cache] < low[ends.name].drop(cache).min() for cache in ends.index])
    assert cells.map(lambda cell: cell.startswith("**")).to_numpy().tolist() == is_clear.to_numpy().tolist()


def test_a_key_that_a_table_does_not_name_joins_its_rows(sampled, tmp_path):
    (file,) = harness.export(sampled.path, format="latex", to=tmp_path, rows="temperature", metric="is_even,length")
    text = file.read_text()
    assert r"temperature & repetition\_penalty & min\_p & is\_even & length \\" in text
    assert (text.count(r" \\"), r"\textbf{" in text) == (11, False)  # two prompts tell no setting apart


@pytest.mark.skipif(shutil.which("pdflatex") is None, reason="needs pdflatex on the PATH")
def test_the_latex_compiles(sampled, budgets, tmp_path):
    files = harness.export(budgets.path, format="latex", to=tmp_path)
    files += harness.export(sampled.path, format="latex", to=tmp_path, rows="category", columns="temperature")
    body = "".join(rf"\input{{{file.name}}}" for file in files)
    paper = rf"\documentclass{{article}}\usepackage{{booktabs,graphicx}}\begin{{document}}{body}\end{{document}}"
    (tmp_path / "paper.tex").write_text(paper)
    done = subprocess.run(["pdflatex", "-halt-on-error", "paper"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:]


def test_a_crowded_line_chart_has_panels_and_every_run(budgets):
    lines = drawn(chart_named(budgets, "kl_along_stream"))
    assert {f"{label} {title}" for title, label in lines} == set(budgets.labels.values()) - {"full"}


def test_memory_follows_one_conversation(budgets):
    data = chart_named(budgets, "memory_along_stream").data.query("run == 'full'")
    tokens = budgets.tokens.query("cache == 'full'")
    longest = tokens[tokens["prompt_id"] == tokens.loc[tokens["position"].idxmax(), "prompt_id"]]
    assert data["tokens"].sum() == len(longest) < len(tokens)


def test_a_heat_map_of_three_keys_averages_none_away(sampled):
    figure = ChartFigure(chart_named(sampled, "two_keys"))
    turns = sampled.turns
    assert [axes.get_title("left") for axes in figure.axes] == ["min_p=0.0", "min_p=0.1"]
    for axes, min_p in zip(figure.axes, (0, 0.1), strict=True):
        rows = turns[(turns[KEYS[1]] == min_p) | (turns[KEYS[0]] == 0)]
        wanted = rows.pivot_table("is_even", KEYS[0], KEYS[2]).to_numpy()
        assert axes.collections[0].get_array().filled(np.nan) == pytest.approx(wanted)


def test_the_titles_of_a_heat_map_s_panels_do_not_overlap():
    grid = pd.DataFrame(1.0, index=["expected_attention"], columns=["0.5", "1.0"])
    grids = {f"repetition_penalty=1.2 budget={budget}": grid for budget in (128, 256, 512)}
    figure = ChartFigure(heat_map("name", "Title", "", grid, grids, str, "Unit"))
    figure.draw_without_rendering()
    boxes = [text.get_window_extent() for text in figure.findobj(Text) if "budget=" in text.get_text()]
    assert len(boxes) == 3
    assert not any(one.overlaps(other) for one, other in itertools.combinations(boxes, 2))


def test_every_category_is_drawn_with_its_whole_name(sampled):
    figure = ChartFigure(chart_named(sampled, "by_category"))
    figure.draw_without_rendering()
    labels = [label for axes in figure.axes for label in (*axes.get_xticklabels(), *axes.get_yticklabels())]
    assert set(SUBJECTS) <= {label.get_text() for label in labels}
    corners = [corner for label in labels for corner in label.get_window_extent().corners()]
    assert all(figure.bbox.padded(1).contains(*corner) for corner in corners)


@given(st.lists(st.text("ab", max_size=4), unique=True), st.integers(0, 60), st.integers(0, 60))
def test_different_labels_never_read_the_same(middles, before, after):
    labels = short_labels("x" * before + middle + "y" * after for middle in middles)
    assert len(set(labels)) == len(middles)
    assert all(len(label) < 52 for label in labels)


def test_a_long_label_shortens_its_keys_and_keeps_their_values():
    names = [f"{cache} temperature=0.5 repetition_penalty=1.2 budget=16" for cache in ("snapkv", "expected_attention")]
    assert short_labels(names) == [
        "snapkv temperat…=0.5 repetiti…=1.2 budget=16",
        "expected_attention tem…=0.5 rep…=1.2 bud…=16",
    ]


def test_letters_that_no_font_has_are_named(run, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(fonts, "_WIDER", ())
    prompts = write_prompts(tmp_path / "p.jsonl", *({"prompt": "Hi", "category": name} for name in ("数学", "art")))
    results = run(f"prompts.path={prompts}", "sampling.max_new_tokens=2")
    harness.plot(results.path, x="category", y="length", to=tmp_path / "a.png")
    assert "such as 学数, so they show as boxes" in " ".join(capsys.readouterr().err.split())


def test_recall_is_drawn_at_its_true_distance(run):
    results = run("task=recall", "task.distances=[64,128]", "task.trials=1", "cache=full,sink", "cache.budget=100")
    lines = drawn(chart_named(results, "recall_by_distance"))
    assert [points[:, 0].tolist() for points in lines.values()] == [[64, 128]] * 2


def test_an_unfinished_run_is_in_no_chart_or_headline_and_is_marked_in_every_table(run, stop_after, tmp_path):
    sweep = ["sampling.temperature=0.5,1", "sampling.top_p=0.5,0.9", "prompts.limit=2", "sampling.max_new_tokens=2"]
    with stop_after(13):
        run(*sweep, "runner.batch_size=1", f"out={tmp_path / 'stopped'}")
    results = harness.load(tmp_path / "stopped")
    (partial,) = results.summary.query("status != 'done'")["run_id"]
    charts = charts_of(results)
    assert "two_keys" in [chart.name for chart in charts]
    for chart in charts:
        assert partial not in chart.data.to_csv()
        assert "leaves out 1 run that did not finish" in chart.caption
    assert headline(results).startswith("Over 3 runs")
    for table in display_tables(results):
        assert table.rows[table.run_ids.index(partial)][0].below.startswith("stopped after 1 of 4 turns")
    _, data = harness.plot(results.path, x="temperature", y="length", hue="top_p", to=tmp_path / "a.png")
    assert len(pd.read_csv(data)) == 3


def test_results_show_themselves_in_a_notebook(cache_sweep):
    shown = cache_sweep._repr_html_()
    assert headline(cache_sweep) in shown
    assert shown.count("<table>") == len(display_tables(cache_sweep))
    figures = cache_sweep.figures
    assert set(figures) == {file.stem for file in (cache_sweep.path / "figures").iterdir()}
    assert isinstance(figures["metric_by_key"], Figure)
    assert figures["metric_by_key"]._repr_png_().startswith(b"\x89PNG")


def test_a_plot_takes_labels_a_title_and_logarithmic_axes(budgets, cli, tmp_path):
    texts = {"--xlabel": "$x^$ & <b>", "--ylabel": "_cost=${seed}", "--title": "50%, [a,b]"}
    axes = ("--x", "budget", "--y", "cache_bytes", "--hue", "cache", "--log", "x", "--log", "y")
    assert cli("plot", budgets.path, *axes, *itertools.chain(*texts.items()), "--to", tmp_path / "a.svg")[0] == 0
    assert all(f"<!-- {html.escape(text)} -->" in (tmp_path / "a.svg").read_text() for text in texts.values())
    for log, scales in (([], ["linear"] * 2), (["x"], ["log", "linear"]), (["x", "y"], ["log"] * 2)):
        (panel,) = ChartFigure(
            curves(budgets, "budget", "cache_bytes", "cache", (), PlotOptions(ylabel="", log=log))
        ).axes
        assert [panel.get_xscale(), panel.get_yscale(), panel.get_ylabel()] == [*scales, ""]
