import contextlib
import fcntl
import gc
import inspect
import itertools
import os
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
from _pytest import runner
from hypothesis import settings
from numba.core.dispatcher import Dispatcher
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import harness
from harness.cli import main
from harness.commands.parsing import COMMANDS
from harness.config.hydra_bridge import Catalogue
from harness.contention import Contention
from harness.engine import loaded_model, paired_timing
from harness.engine.backends.packed import PackedBackend
from harness.engine.loop import Engine
from harness.files import user_code as importing
from harness.runner import recorder
from harness.runner.recorder import RunRecorder
from tests.models import save
from tests.processes import Command, shorten_timings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# Each takes seconds, and has tests of its own.
UNADORNED = ("runner.compare=false", "runner.report=false")
# These see the passes that loading and warming up make.
_WATCH_LOADING = {"loads", "fed", "steps", "clock"}
_TESTS_BETWEEN_FULL_COLLECTIONS = 1000
_finished_tests = itertools.count(1)


def pytest_addoption(parser):
    parser.addoption("--slurm", action="store_true", help="run the tests that start a Slurm cluster")
    parser.addoption("--llama-server", action="store_true", help="run the tests that start llama.cpp's server")
    parser.addoption("--soak", action="store_true", help="run the endurance tests at full size")
    parser.addoption(
        "--whole", action="store_true", help="check all of the reference losses, and compile for all layers"
    )


def pytest_runtest_setup(item):
    # Importing kvpress puts its patches there, and the stock models that tests compare with would run them.
    ALL_ATTENTION_FUNCTIONS._local_mapping.clear()
    if item.get_closest_marker("slurm") and not item.config.getoption("slurm"):
        pytest.skip("needs Debian's slurm-wlm and munge: run `make test-slurm`")
    if item.get_closest_marker("llama_server") and not item.config.getoption("llama_server"):
        pytest.skip("needs llama-server on the PATH: run `make test-server`")


def pytest_terminal_summary(terminalreporter, config):
    for report in terminalreporter.getreports("passed") if config.getoption("soak") else ():
        for name, figure in report.user_properties:
            terminalreporter.line(f"{report.head_line}: {name}: {figure}")


def pytest_collection():
    gc.disable()  # the test modules import millions of objects, none of which is garbage


def pytest_collection_finish():
    gc.set_threshold(50_000)  # each test ends with a collection
    gc.enable()
    # Every run collects garbage before it measures, and would otherwise walk all of torch and transformers each time.
    gc.freeze()


def pytest_runtest_protocol(item, nextitem):
    return runner.pytest_runtest_protocol(item, nextitem)


# Python maps its frames 16 KiB at a time and unmaps them at once, so each call across an edge is a page fault.
# A frame of just over 1 MiB gets a block of 2, in which all of a test's frames then fit.
pytest_runtest_protocol.__code__ = pytest_runtest_protocol.__code__.replace(co_stacksize=2**17)


def pytest_runtest_logfinish():
    # The same goes for all that earlier tests have imported and cached, which would double the time of a tiny run.
    if next(_finished_tests) % _TESTS_BETWEEN_FULL_COLLECTIONS == 0:
        gc.unfreeze()
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def composed_once():
    """Hydra composes each choice of the built-in options once for all tests. It takes a third of a tiny run."""
    first, initialise = Catalogue(), Catalogue.__init__

    @cache
    def plain_node(choices):
        return Catalogue.hydra_node(first, (), None if choices is None else dict(choices))

    def hydra_node(overrides, choices):
        if overrides:
            return Catalogue.hydra_node(first, overrides, choices)
        return plain_node(None if choices is None else tuple(choices.items()))

    def sharing(self, *folders, **named):
        if any((*folders, *named.values())):
            initialise(self, *folders, **named)
        else:
            vars(self).update(vars(first), hydra_node=hydra_node)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Catalogue, "__init__", sharing)
        yield


@pytest.fixture(scope="session", autouse=True)
def compiled_once(tmp_path_factory):
    """A worker waits for a kernel that another is compiling, and then finds it in the cache."""
    folder, compile_kernel = tmp_path_factory.getbasetemp().parent, Dispatcher.compile

    def in_turn(self, signature):
        with (folder / f"{self.py_func.__name__}.lock").open("w") as lock:
            with contextlib.suppress(OSError):  # on a deadlock, both compile
                fcntl.lockf(lock, fcntl.LOCK_EX)
            return compile_kernel(self, signature)

    with pytest.MonkeyPatch.context() as patch:
        if "PYTEST_XDIST_WORKER" in os.environ:
            patch.setattr(Dispatcher, "compile", in_turn)
        yield


@pytest.fixture(scope="session", autouse=True)
def quick_children():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parent / "child_site"), prepend=os.pathsep)
        yield


@pytest.fixture(scope="session", autouse=True)
def no_waiting_for_the_disk():
    """Only a power cut would show the difference. A closed file is still refused."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", os.fstat)
        yield


@pytest.fixture(scope="session", autouse=True)
def quiet_machine():
    """Tests run side by side, and would otherwise be warned of one another."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recorder, "ContentionMeter", lambda: SimpleNamespace(read=lambda: Contention(1.0, 0.0)))
        patch.setattr(paired_timing, "waited_seconds", lambda: 0.0)
        yield


@pytest.fixture(scope="session", autouse=True)
def brief_timings():
    with pytest.MonkeyPatch.context() as patch:
        shorten_timings(patch.setattr)
        yield


@pytest.fixture
def unrendered_charts(monkeypatch):
    """For tests that look at no picture. Charts are still built, and only matplotlib's slow rendering is left out."""

    def save_blank(figure, file, **options):
        if isinstance(file, Path):
            file.touch()

    monkeypatch.setattr("harness.views.charts.base.ChartFigure.savefig", save_blank)
    monkeypatch.setattr("harness.views.charts.base.ChartFigure.settle_layout", lambda figure: None)


@pytest.fixture
def no_charts(monkeypatch):
    monkeypatch.setattr("harness.views.charts.saving.save_figures", lambda results: [])


@pytest.fixture
def no_page(request, monkeypatch):
    """For tests that look at no chart or page, which take seconds. `with_page` makes an exception."""
    if "with_page" not in request.fixturenames:
        request.getfixturevalue("no_charts")
        monkeypatch.setattr("harness.views.page.writing.write_page", lambda results, figures: None)


@pytest.fixture
def with_page():
    pass


@pytest.fixture
def no_table_files(request, monkeypatch):
    """For tests that read none, since writing them takes longer than a tiny run. `with_table_files` makes an exception.

    `verify` reads them.
    """
    if "with_table_files" not in request.fixturenames:
        monkeypatch.setattr("harness.analysis.table_files._write_files", lambda results: None)


@pytest.fixture
def with_table_files():
    pass


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    """A command that names no folder writes under the working one."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def tiny_models():
    return {}


@pytest.fixture(autouse=True)
def loaded_once(request):
    """Runs share the loaded tiny model, unless the test watches it load, or takes `monkeypatch` and may change how."""
    patches = "monkeypatch" in inspect.signature(request.function).parameters
    if patches or "tiny_folder" not in request.fixturenames or _WATCH_LOADING.intersection(request.fixturenames):
        yield
        return
    models, folder, load = *map(request.getfixturevalue, ("tiny_models", "tiny_folder")), loaded_model.LoadedModel

    def sharing(checkpoint):
        if checkpoint.settings.name != str(folder) or checkpoint.adapters:
            return load(checkpoint)
        if checkpoint.settings not in models:
            models[checkpoint.settings] = load(checkpoint)
        return models[checkpoint.settings]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loaded_model, "LoadedModel", sharing)
        yield


@pytest.fixture(autouse=True)
def no_user_code_yet():
    """Once a test has named a class of `tests` as its plug-in, all tests' lines would count as a user's."""
    importing._imported.clear()


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "reference").is_dir():
        pytest.skip("../shared, with the reference losses and public prompt sets, is not beside this checkout")
    return folder


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return save(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_chat(tiny_folder):
    return harness.ChatModel({"model": {"name": tiny_folder, "device": "cpu"}, "sampling.max_new_tokens": 12})


@pytest.fixture
def steps(monkeypatch):
    """The number of tokens that each row of each forward pass takes."""
    sizes, forward = [], PackedBackend.forward

    def counting(self, feeds):
        sizes.extend(len(feed.token_ids) for feed in feeds)
        return forward(self, feeds)

    monkeypatch.setattr(PackedBackend, "forward", counting)
    return sizes


@pytest.fixture
def run(tiny_folder, tmp_path):
    """harness.run into a new folder, on the tiny model and the CPU unless the overrides say otherwise."""
    numbers = itertools.count()

    def run(*overrides):
        out = tmp_path / f"out{next(numbers)}"
        return harness.run([f"model.name={tiny_folder}", "model.device=cpu", f"out={out}", *UNADORNED, *overrides])

    return run


@pytest.fixture
def cli(tiny_folder, tmp_path, capsys, monkeypatch):
    """The exit status, standard output and standard error of a command on the tiny model."""
    monkeypatch.setenv("COLUMNS", "80")

    def cli(*arguments):
        capsys.readouterr()
        words, model = [*map(str, arguments)], f"model.name={tiny_folder}"
        if arguments[:1] in (("chat",), ("templates",)):
            words.insert(1, model)
        elif not (words and words[0] in COMMANDS):
            words = [model, f"out={tmp_path}/out", "runner.report=false", *words]
        status = main(words)
        return status, *capsys.readouterr()

    return cli


@pytest.fixture
def start(tmp_path):
    """Starts a command in a process of its own."""
    commands = []

    def start(*words, prepare=None):
        commands.append(Command(words, tmp_path / f"command{len(commands)}.log", prepare))
        return commands[-1]

    yield start
    for command in commands:
        command.process.kill()


@pytest.fixture
def fed(monkeypatch):
    """The number of tokens that each forward pass takes after the warm-up, as a list for each of its rows."""
    passes, forward, begin = [], PackedBackend.forward, RunRecorder.begin
    began = []

    def counting(self, feeds):
        if began:
            passes.append([len(feed.token_ids) for feed in feeds])
        return forward(self, feeds)

    def warming(*arguments):
        began.clear()
        return load_weights(*arguments)

    load_weights = loaded_model.load_weights
    monkeypatch.setattr(loaded_model, "load_weights", warming)
    monkeypatch.setattr(RunRecorder, "begin", lambda *arguments: began.append(True) or begin(*arguments))
    monkeypatch.setattr(PackedBackend, "forward", counting)
    return passes


@pytest.fixture
def loads(monkeypatch):
    """The name of each model whose weights are loaded."""
    names, load_weights = [], loaded_model.load_weights

    def noting(source, native):
        names.append(source.settings.name)
        return load_weights(source, native)

    monkeypatch.setattr(loaded_model, "load_weights", noting)
    return names


@pytest.fixture
def stop_after(monkeypatch):
    """`with stop_after(3):` presses Ctrl-C once that many turns are journalled."""

    @contextlib.contextmanager
    def stop_after(turns):
        append, written = recorder.append_turn, itertools.count(1)

        def interrupted(run, record):
            append(run, record)
            if next(written) == turns:
                raise KeyboardInterrupt

        with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
            patch.setattr(recorder, "append_turn", interrupted)
            yield
        assert next(written) == turns + 1

    return stop_after


@pytest.fixture
def clock(monkeypatch):
    """The engine's clock, which only forward passes move. Each takes `cost(feeds)` seconds."""
    clock, forward = SimpleNamespace(now=0.0, cost=lambda feeds: 0.01), PackedBackend.forward

    def ticking(self, feeds):
        clock.now += clock.cost(feeds)
        return forward(self, feeds)

    monkeypatch.setattr(PackedBackend, "forward", ticking)
    monkeypatch.setattr(Engine, "clock", lambda self: clock.now)
    return clock
