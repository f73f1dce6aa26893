import pytest

import harness
from harness import InputError
from tests.driving import answer_of, journal, manifest, stock_greedy, tokens_by_turn
from tests.models import encoder_tokenizer, save, tiny_encoder_decoder, tiny_model

pytestmark = pytest.mark.usefixtures("no_table_files")

QUICK = ("prompts.limit=2", "sampling.max_new_tokens=8", "template=user_assistant")


@pytest.fixture(scope="module")
def t5_folder(tmp_path_factory):
    # The folder's name must not be what tells a T5 model.
    return save(tmp_path_factory.mktemp("checkpoint-500"), tiny_encoder_decoder(), encoder_tokenizer())


@pytest.mark.parametrize(("model_type", "penalty"), [("t5", 1.2), ("bart", 1.0)])
def test_runs_give_the_tokens_of_generate(run, tmp_path, model_type, penalty):
    model = tiny_encoder_decoder(model_type, max_position_embeddings=512)
    folder = save(tmp_path / "m", model, encoder_tokenizer())
    results = run(f"model.name={folder}", *QUICK, "sampling.num_beams=1,3", "runner.chunk_size=7")
    assert manifest(results)["settings"]["sampling.repetition_penalty"] == penalty
    for number, beams in enumerate((1, 3)):
        turns = journal(results, number)
        assert [turn["turn"] for turn in turns] == [0, 1, 0, 1]
        for turn in turns:
            assert turn["context"].count(encoder_tokenizer().eos_token_id) == 1
            expected = stock_greedy(model, turn["context"], 8, num_beams=beams, repetition_penalty=penalty)
            assert turn["response_ids"] == expected
    assert turns[0]["context"] == encoder_tokenizer().encode(f"USER: {turns[0]['prompt']}\nASSISTANT:")


def test_an_explicit_penalty_of_one_stands_and_a_path_makes_no_t5(t5_folder, tmp_path):
    model, ids = tiny_encoder_decoder(), encoder_tokenizer().encode("Hello")
    plain, penalised = (stock_greedy(model, ids, 20, repetition_penalty=penalty) for penalty in (1.0, 1.2))
    assert plain != penalised
    settings = {"model.name": t5_folder, "sampling.max_new_tokens": 20}
    by_default = harness.ChatModel(settings)
    assert answer_of(by_default, "Hello").response_ids == penalised
    assert answer_of(by_default, "Hello", repetition_penalty=1.0).response_ids == plain
    assert answer_of(harness.ChatModel(settings | {"sampling.repetition_penalty": 1.0}), "Hello").response_ids == plain
    assert answer_of(by_default, "Hello", max_length=6).response_ids == stock_greedy(
        model, ids, None, max_length=6, repetition_penalty=1.2
    )
    named_alike = harness.ChatModel({"model.name": save(tmp_path / "flan-t5-llama", tiny_model())})
    assert named_alike.settings.sampling.repetition_penalty == 1


@pytest.mark.usefixtures("with_table_files")
def test_a_sweep_over_both_kinds_of_model_resumes_and_verifies(run, t5_folder, tiny_folder, tmp_path, stop_after):
    sweep = (f"model.name={t5_folder},{tiny_folder}", *QUICK, "sampling.temperature=0.8")
    with stop_after(1):
        run(*sweep, f"out={tmp_path / 'saved'}")
    saved = run(*sweep, f"out={tmp_path / 'saved'}")
    assert saved.summary["sampling.repetition_penalty"].tolist() == [1.2, 1.0]
    verification = harness.verify(saved.path, [f"out={tmp_path / 'again'}"])
    assert (verification.verdict, tokens_by_turn(verification.results)) == ("identical", tokens_by_turn(saved))


@pytest.mark.parametrize("override", ["cache=sink", "cache=window", "cache=recompute", "task=score"])
def test_what_makes_no_sense_is_refused_before_the_weights_load(run, t5_folder, loads, override):
    with pytest.raises(InputError, match=f"{override} cannot run on .*(reads the whole conversation|answers a text)"):
        run(f"model.name={t5_folder}", override)
    assert not loads


def test_a_text_past_the_encoder_s_positions_overflows(run, tmp_path):
    folder = save(tmp_path / "m", tiny_encoder_decoder("bart"), encoder_tokenizer())
    turns = run(f"model.name={folder}", f"prompts.message={'z ' * 200}z").turns
    assert turns[["finish_reason", "response_tokens"]].to_numpy().tolist() == [["overflow", 0]]


def test_t5_has_fastchat_s_context_and_can_be_told_to_pass_it(run, t5_folder):
    arguments = (f"model.name={t5_folder}", f"prompts.message={'z' * 2100}", "sampling.max_new_tokens=1")
    turns = run(*arguments, "runner.on_overflow=stop,continue,cut_middle").turns
    assert turns["finish_reason"].tolist() == ["overflow", "length", "length"]
    assert turns["past_context"].tolist() == [False, True, False]
    assert 2040 < turns["context_tokens"].iloc[2] <= 2048


@pytest.mark.usefixtures("with_table_files")
def test_a_first_token_that_the_checkpoint_forces_is_forced_as_in_generate(run, tmp_path):
    model = tiny_encoder_decoder("bart")
    model.generation_config.forced_bos_token_id = 70
    folder = save(tmp_path / "m", model, encoder_tokenizer())
    given = (f"model.name={folder}", "prompts.message=Hello", "sampling.max_new_tokens=8")
    results = run(*given, "sampling.num_beams=1,3", "sampling.temperature=0,0.8")
    for number, saved in enumerate(results.runs):
        (turn,) = journal(results, number)
        assert turn["response_ids"][0] == 70
        if not saved.spec.by_key["sampling.temperature"]:
            beams = saved.spec.by_key["sampling.num_beams"]
            assert turn["response_ids"] == stock_greedy(model, turn["context"], 8, num_beams=beams)
    assert harness.verify(results.path, [f"out={tmp_path / 'again'}", "runner.report=false"]).verdict == "identical"

    model.generation_config.forced_bos_token_id = 10**6
    with pytest.raises(InputError, match="has no token 1000000"):
        run(f"model.name={save(tmp_path / 'other', model, encoder_tokenizer())}")
