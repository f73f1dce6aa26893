"""The Triton kernel in the real engine, under the interpreter, against torch's path."""

import copy
import importlib.util
import inspect
from dataclasses import replace
from functools import cache, partial

import pytest
import torch

from harness import InputError
from harness.cache import H2O, STRATEGIES, TOVA, Full, KeyDiff, Recompute, Sink, Window
from harness.cache.paged.attention import EagerAttention
from harness.cache.strategies.kvpress import KVPress
from harness.engine.backends.base import Feed
from harness.engine.backends.fast_paths import use_fast_paths, use_triton
from harness.engine.backends.graphs import DecodeGraphs
from harness.engine.gpu_kernels import attention, check, decode
from harness.engine.gpu_kernels.attention import GPU_TILING, SMALL_TILING, TritonAttention
from harness.records import PromptSpan
from harness.settings import ModelSettings
from tests.driving import backend_for, tokens_by_turn
from tests.gpu_kernels.compiling import layer
from tests.models import random_ids, tiny_model
from tests.simulated import DEVICE, simulated

pytestmark = pytest.mark.usefixtures("interpreted")

# With their steps, the first row passes a split and closes a quantised group, and the second evicts nothing.
LENGTHS = (95, 20)
STEPS = 2
BUDGET = 70
ONE_LAYER = ("llama", (("num_hidden_layers", 1),))


@cache
def torch_path(architecture, changes=()):
    return backend_for(tiny_model(architecture, **dict(changes)), native=False)


@torch.inference_mode()
def decoded(backend, retention, lengths):
    """The logits of each step, and then each slot's position and statistics."""
    rows = [(backend.new_cache(retention), random_ids(length + STEPS, seed=length), length) for length in lengths]
    for store, _, length in rows:
        store.prompts = [PromptSpan(0, length)]
    steps = [
        backend.forward([Feed(store, ids, length + step, 1) for store, ids, length in rows])
        for step in range(STEPS + 1)
    ]
    groups = [group for store, _, _ in rows for group in store.groups]
    names = ["positions", *retention.statistics]
    return steps, [group.pool.slots.read_metadata(names, group.slots.ids) for group in groups]


def require_torch_s_results(retention, model=ONE_LAYER, lengths=LENGTHS, tiling=SMALL_TILING):
    backend = torch_path(*model)
    ours = copy.copy(backend)
    ours.attention = TritonAttention(backend.attention, tiling)
    (steps, slots), (expected_steps, expected_slots) = (decoded(each, retention, lengths) for each in (ours, backend))
    torch.testing.assert_close(steps, expected_steps, atol=5e-5, rtol=0)
    for own, expected in zip(slots, expected_slots, strict=True):
        is_held = expected["positions"] >= 0
        for name, tensor in own.items():
            torch.testing.assert_close(tensor[is_held], expected[name][is_held], atol=1e-5, rtol=1e-5)


CACHES = {
    **{
        kind.__name__: kind(**({} if kind is Full else {"budget": BUDGET}))
        for kind in STRATEGIES.values()
        if kind not in (Recompute, KVPress)  # one never decodes, and the other needs a press
    },
    "uneven heads": KeyDiff(budget=BUDGET, allocation="heads"),
    "uneven heads, evicting": H2O(budget=BUDGET, schedule="while_decoding", allocation="heads"),
    "many sinks": Sink(budget=BUDGET + 10, sinks=BUDGET),
    "8 bits": Full(bits=8),
    "4 bits": Sink(budget=BUDGET, bits=4),
    "2 bits": H2O(budget=BUDGET, bits=2),
    "evicting in the open group": TOVA(budget=12, bits=4),
}


@pytest.mark.parametrize("name", CACHES)
def test_each_cache_gives_torch_s_logits_and_statistics(name, interpreted):
    interpreted.is_counting = True
    require_torch_s_results(CACHES[name].retention())
    assert interpreted.bytes


def test_the_gpu_s_tiling_gives_them_too():
    require_torch_s_results(H2O(budget=270).retention(), lengths=(300,), tiling=GPU_TILING)


@pytest.mark.parametrize(
    ("architecture", "strategy"),
    [
        ("gemma2", Sink(budget=12)),  # a cap on the scores, and a window that the sinks leave
        ("mistral", Sink(budget=8, sinks=2)),  # a window that they stay in
        ("gptj", Sink(budget=12)),  # neighbouring channels rotate, and only some
        ("falcon", Window(budget=12)),  # one key-value head
        ("gpt_oss", H2O(budget=12)),  # learned sinks
        ("llama4", Sink(budget=14, sinks=2)),  # chunks
    ],
)
def test_each_kind_of_layer_gives_them(architecture, strategy):
    require_torch_s_results(strategy.retention(), (architecture,), lengths=(21,))


def test_a_sink_leaves_a_window_at_the_right_step():
    require_torch_s_results(Sink(budget=16, positions="original").retention(), ("mistral",), lengths=(8,))


def test_a_sweep_gives_the_tokens_of_torch_and_names_its_kernel(run):
    sweep = ("cache=full,sink,h2o", "cache.budget=16", "prompts.limit=1", "sampling.max_new_tokens=3")
    ours, expected = (run(*sweep, f"model.kernels={kernels}") for kernels in ("triton", "torch"))
    assert tokens_by_turn(ours) == tokens_by_turn(expected)
    assert list(ours.summary["attention"]) == ["triton"] * 3


@pytest.mark.parametrize("name", ["Full", "4 bits", "H2O"])
def test_a_graph_replays_the_kernel_with_fresh_lengths_pages_and_angles(name, monkeypatch):
    model, retention = tiny_model(num_hidden_layers=1), CACHES[name].retention()
    expected, _ = decoded(torch_path(*ONE_LAYER), retention, (95,))
    with simulated(monkeypatch) as device:
        monkeypatch.setattr(attention, "launch", partial(device.launch, attention.launch))
        backend = device.backend_for(model)
        backend.attention, backend.graphs = TritonAttention(backend.attention), DecodeGraphs(DEVICE)
        with backend.reserving(retention, 1, 100):
            steps = [[logits.cpu() for logits in step] for step in decoded(backend, retention, (95,))[0]]
    torch.testing.assert_close(steps, expected, atol=5e-5, rtol=0)
    assert (backend.graphs.captures, backend.graphs.replays) == (1, STEPS)


def test_keys_that_are_not_finite_reach_the_logits():
    backend = copy.copy(torch_path(*ONE_LAYER))
    backend.attention = TritonAttention(backend.attention)
    with torch.inference_mode():
        store, ids = backend.new_cache(Full().retention()), random_ids(9)
        backend.forward([Feed(store, ids, 8, 0)])
        (group,) = store.groups
        group.pool.exact.states["keys"][0][group.slots.ids[0, 0, 0], 3] = torch.nan
        assert backend.forward([Feed(store, ids, 9, 1)])[0].isnan().all()


def test_a_right_kernel_passes_the_check_by_a_wide_margin_in_bfloat16():
    with torch.inference_mode():
        errors = list(check.errors(TritonAttention(EagerAttention()), [layer(torch.bfloat16, 96, 1, softcap=50.0)]))
    assert len(errors) == 10
    assert all(0 < error < tolerance / 3 for _, error, tolerance in errors)


# What is replaced, by what, and a cache and a model that it must show in.
FAULTS = {
    "a row's last token is left out": ("(slots < stop)", "(slots < stop - 1)", "Full"),
    "an empty slot is read": ("is_seen = is_held\n", "is_seen = slots < stop + 1\n", "Full"),
    "every page is the first": ("pages + slots // PAGE", "pages + slots // PAGE * 0", "Full"),
    "every head has the first's pages": ("+ row) * heads + head % heads)", "+ row) * heads)", "Full"),
    "every head has the first's length": (
        "length = tl.load(held + head)",
        "length = tl.load(held + row * heads)",
        "uneven heads",
    ),
    "earlier blocks do not fade": ("outputs * fading[:, None]", "outputs", "Full"),
    "splits are joined unweighted": ("parts * shares[:, None]", "parts", "Full"),
    "later splits are not joined": ("first += JOINED", "first += splits", "many sinks"),
    "sinks meet the moved query": ("tl.load(shown_queries +", "tl.load(moved_queries +", "Sink"),
    "sinks count twice": ("tl.where(is_of_sinks, 0, renumbered_sinks)", "tl.where(is_of_sinks, 0, 0)", "Sink"),
    "the new key is not moved": ("key_partners, row_cos, row_sin)", "key_partners, row_cos, row_sin * 0)", "Sink"),
    "weights replace their total": ("earlier + drawn", "drawn", "H2O"),
    "the open group is read as codes": (
        "is_open = is_held & (key_positions >=",
        "is_open = is_held & (key_positions >",
        "8 bits",
    ),
    "all codes of a byte are its first": (" >> shifts)", ")", "4 bits"),
    "a window is one token too long": ("- positions < reach", "- positions <= reach", None),
}


@pytest.fixture
def plant(tmp_path, monkeypatch):
    def plant(old, new):
        source = inspect.getsource(decode)
        assert source.count(old) == 1
        (tmp_path / "broken.py").write_text(source.replace(old, new))
        spec = importlib.util.spec_from_file_location("broken", tmp_path / "broken.py")
        broken = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(broken)
        monkeypatch.setattr(attention, "decode", broken)

    return plant


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught_by_these_tests_and_by_the_check_in_bfloat16(fault, plant):
    old, new, name = FAULTS[fault]
    plant(old, new)
    with pytest.raises(AssertionError, match="not close"):
        if name is None:
            test_a_sink_leaves_a_window_at_the_right_step()
        else:
            require_torch_s_results(CACHES[name].retention(), lengths=LENGTHS[:1])
    with torch.inference_mode():
        spec = layer(torch.bfloat16, 128, 1) if name else layer(torch.bfloat16, 128, 1, window=4096)
        assert "differs from torch" in check.first_fault(TritonAttention(EagerAttention()), [spec])


def test_a_broken_kernel_is_refused_when_asked_for_and_else_leaves_a_note(plant, monkeypatch):
    plant(*FAULTS["every page is the first"][:2])
    backend = copy.copy(torch_path(*ONE_LAYER))
    with pytest.raises(
        InputError, match=r"kernels=triton cannot run on m: it differs from torch's .* under cache=full"
    ):
        list(use_fast_paths(backend, ModelSettings(name="m", kernels="triton", cuda_graphs=False), []))
    on_gpu = ModelSettings(name="m", device="cuda", cuda_graphs=False)
    (note,) = use_fast_paths(backend, on_gpu, [])
    assert note.endswith("without the Triton kernel, which is slower: TRITON_INTERPRET is set.")
    assert (backend.kernel, backend.attention.name) == ("sdpa", "sdpa")

    plant("head = tl.program_id(0)  #", "head = tl.no_such_function(0)  #")
    assert use_triton(backend).startswith("Triton failed")
    monkeypatch.setattr(attention, "IS_INTERPRETED", False)
    assert "needs a CUDA GPU, or TRITON_INTERPRET=1" in use_triton(backend)


def test_what_the_kernel_cannot_serve_is_named(run):
    assert use_triton(backend_for(tiny_model("bloom"))) == "it runs on its own attention and cache"
    backend = copy.copy(torch_path(*ONE_LAYER))
    backend.layers = [replace(spec, states=replace(spec.states, key_dim=576)) for spec in backend.layers]
    assert use_triton(backend) == "its heads have more than 256 channels"
    with pytest.raises(InputError, match=r"drop it or model\.attention"):
        run("model.kernels=triton", "model.attention=eager")
