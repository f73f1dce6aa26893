"""Runs on a mock server: what is sent, what is refused, and what is recorded."""

import json
import shlex
import subprocess
import sys
import threading

import pytest

import harness
from harness import InputError
from harness.analysis.baselines import differing_keys
from harness.cli import main
from harness.providers.served.requests import Endpoint, Session
from harness.views.page.commands import PageCommands
from tests.server.mock import Answer, MockServer

NOT_SAMPLING = ("model", "messages", "stream", "stream_options", "seed", "cache_salt")
COMMON = {"temperature": 0.0, "top_p": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0, "max_tokens": 256}
OF_GPU_SERVERS = {**COMMON, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0, "min_tokens": 0}
OF_LLAMA_CPP = {
    **COMMON,
    **{"top_k": 0, "min_p": 0.0, "typical_p": 1.0, "top_n_sigma": -1, "repeat_penalty": 1.0, "repeat_last_n": 2**20},
    **{"mirostat": 0, "dynatemp_range": 0, "ignore_eos": False, "cache_prompt": False},
    "samplers": ["penalties", "temperature", "top_n_sigma", "top_k", "top_p", "min_p", "typ_p"],
}
HOT = "sampling.temperature=0.7"


def sampling_of(request):
    return {name: value for name, value in request.body.items() if name not in NOT_SAMPLING}


def as_llama_cpp(server, file="/models/small.gguf"):
    server.pages["/v1/models"] = {"data": [{"id": "small", "owned_by": "llamacpp"}]}
    about = {"build_info": "b42", "model_path": file, "total_slots": 2, "default_generation_settings": {"n_ctx": 8}}
    server.pages["/props"] = about


def test_a_conversation_is_sent_whole_and_recorded_with_the_servers_counts(server, served):
    results = served("template.system=Be brief", "runner.batch_size=1")
    assert [(message["role"], message["content"]) for message in server.requests[1].body["messages"]] == [
        ("system", "Be brief"),
        ("user", "a one"),
        ("assistant", "You said: a one"),
        ("user", "a two"),
    ]
    turns = results.turns
    assert list(turns["response"]) == [f"You said: {prompt}" for prompt in turns["prompt"]]
    assert list(turns["context_tokens"]) == [4, 10] * 3
    assert (set(turns["response_tokens"]), set(turns["finish_reason"])) == ({4}, {"eos"})
    assert ((turns["ttft_s"] > 0) & (turns["ttft_s"] < turns["latency_s"])).all()
    (row,) = results.summary.to_dict("records")
    assert (row["status"], row["response_tokens"], row["length"]) == ("done", 24, 4)
    assert row["decode_tokens_per_s"] > 0
    manifest = results.runs[0].manifest
    assert (manifest.served_model, manifest.server_fingerprint, manifest.backend) == ("small", "mock-1", "openai")
    assert not {"model.dtype", "model.device", "model.load_8bit"} & manifest.spec.by_key.keys()


def test_what_a_server_does_not_tell_stays_empty(server, served):
    server.reply = lambda request: Answer("Yes yes yes yes yes yes", has_usage=False)
    results = served("sampling.samples=2", HOT, "runner.report=true")
    counts = ["response_tokens", "cache_bytes", "evicted_tokens", "guarded_tokens", "decode_tokens_per_s"]
    assert results.turns[[*counts, "context_tokens", "prefill_tokens", "cache_tokens"]].isna().all(axis=None)
    assert results.summary[[*counts, "mean_nll", "dtype", "throughput_tokens_per_s"]].isna().all(axis=None)
    assert results.summary.reindex(columns=["length", "repetition", "diversity", "mean_logprob"]).isna().all(axis=None)
    assert results.tokens.empty
    assert "small gave 12 answers." in (results.path / "report.html").read_text()


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("openai", COMMON),
        ("vllm", OF_GPU_SERVERS),
        ("sglang", OF_GPU_SERVERS),
        ("llama.cpp", OF_LLAMA_CPP),
    ],
)
@pytest.mark.usefixtures("no_table_files")
def test_every_value_that_a_server_takes_is_sent_although_it_is_neutral(server, served, kind, expected):
    served(f"model.server={kind}", "prompts.limit=1")
    assert sampling_of(server.requests[0]) == expected


@pytest.mark.usefixtures("no_table_files")
def test_a_sweep_sends_each_value_under_the_servers_name_and_a_seed_for_each_sample(server, served):
    fixed = ["sampling.repetition_penalty=1.2", "sampling.suppress_tokens=[7]", "sampling.stop=END", "prompts.limit=1"]
    results = served("model.server=llama.cpp", HOT, "sampling.top_k=5,9", "sampling.samples=2", *fixed)
    changed = {"temperature": 0.7, "repeat_penalty": 1.2, "logit_bias": {"7": False}, "stop": ["END"]}
    expected = [OF_LLAMA_CPP | changed | {"top_k": top_k} for top_k in (5, 9) for _ in range(4)]
    assert list(map(sampling_of, server.requests)) == expected
    first, second = ({request.body["seed"] for request in server.requests[start : start + 4]} for start in (0, 4))
    assert first == second
    assert len(first) == 4
    assert list(results.labels.values()) == ["top_k=5", "top_k=9"]


def test_mt_bench_s_temperatures_go_by_category(server, served, prompts_file):
    prompts = prompts_file(*({"turns": [name], "category": name} for name in ("writing", "math")))
    served("sampling=mt_bench", prompts)
    assert {request.prompt: request.body["temperature"] for request in server.requests} == {"writing": 0.7, "math": 0}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (f"{HOT} sampling.top_k=0,5", "sampling.top_k cannot be applied by model.server=openai"),
        (f"{HOT} sampling.min_p=0.1", "use model.server=vllm, llama.cpp, ollama or sglang"),
        ("model.server=ollama sampling.suppress_tokens=[7]", "sampling.suppress_tokens cannot"),
        ("model.server=llama.cpp sampling.min_new_tokens=2", "sampling.min_new_tokens cannot"),
        (f"model.server=vllm {HOT} sampling.typical_p=0.5", "sampling.typical_p cannot"),
        ("model.server=vllm sampling.temperature=0.001", "must be from 0.01 to 2"),
        ("model.server=vllm sampling.temperature=1,2.5", "must be from 0.01 to 2"),
        ("model.server=vllm sampling.stop=[a,b,c,d,e]", "takes 4 stop strings"),
        ("model.fields.stream=false", "cannot set stream"),
        ("model.fields.max_tokens=many", "max_tokens must be a whole number"),
        ("model.fields.seed=1", "every sample the same seed"),
        ("model.fields.temperature=0.5", r"Use sampling\.temperature"),
        ("model.server=ollama model.fields.options.top_k=5", r"Use sampling\.top_k"),
        ("sampling.temperature=0,0.7 model.fields.temperature=null", r"the place of sampling\.temperature"),
        ("sampling.max_new_tokens=5,9 model.fields.max_completion_tokens=9", "the limit of 5 tokens"),
        ("template=user_assistant model.fields.stop=null", "would drop the stop strings"),
        ("model.server=vllm template.kwargs.a=1 model.fields.chat_template_kwargs.a=2", "what the template"),
        ("sampling.frequency_penalty=3", "must be from -2 to 2"),
        ("sampling=beam", "sampling.num_beams cannot"),
        ("sampling=checkpoint", "a server shows none"),
        ("sampling.max_length=50", "sampling.max_length cannot"),
        ("sampling.stop=[a,b,c,d,e]", "takes 4 stop strings"),
        ("cache=full,sink", "cache=sink cannot run on a server"),
        ("cache.bits=8", "cache.bits cannot run on a server"),
        ("task=score", "needs the model's logits"),
        ("runner.on_overflow=truncate", "needs the model's tokenizer"),
        ("metrics=[repetition]", "a server gives only their text"),
        ("model.dtype=float16", "model.dtype applies to no run here: a server loads"),
        ("runner.chunk_size=8", "runner.chunk_size applies to no run"),
        ("template=tokenizer", "needs the model's tokenizer"),
        ("model.server=ollama template=vicuna", "inside the model's own template"),
        ("template.kwargs.enable_thinking=false", "would drop template.kwargs"),
        ("prompts.answer_prefix=So", "have an answer prefix"),
        ("model.url=null", "There is no default"),
        ("model.name=null", "needs model.name"),
        ("model.api_key_env=NO_SUCH_VARIABLE", "NO_SUCH_VARIABLE is empty or not set"),
        ("model=distilgpt2", "model.url applies to no run here: it belongs to model=server"),
    ],
)
def test_what_a_server_would_drop_is_refused_before_any_request(server, served, tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        served(*overrides.split())
    assert (server.requests, server.looks, list(tmp_path.glob("served*"))) == ([], [], [])


@pytest.mark.usefixtures("no_table_files")
def test_own_fields_are_sent_and_swept_and_a_null_leaves_one_out(server, served, tmp_path):
    fields = ["model.fields.reasoning_effort=low,high", "model.fields.metadata.study=one", "model.fields.top_p=null"]
    results = served(*fields, "prompts.limit=1")
    assert list(results.labels.values()) == ["reasoning_effort=low", "reasoning_effort=high"]
    others = {name: value for name, value in COMMON.items() if name != "top_p"} | {"metadata": {"study": "one"}}
    expected = [others | {"reasoning_effort": effort} for effort in ("low", "low", "high", "high")]
    assert list(map(sampling_of, server.requests)) == expected

    again = harness.rerun(results.path, [f"model.url={server.url}", f"out={tmp_path}/again"])
    assert again.labels == results.labels
    assert sorted(map(str, (request.body for request in server.requests[4:]))) == sorted(
        str(request.body) for request in server.requests[:4]
    )


@pytest.mark.parametrize(
    ("host", "fields", "sent"),
    [
        ("api.openai.com", {}, {"max_completion_tokens": 9}),
        ("api.openai.com", {"max_tokens": None, "max_completion_tokens": 80}, {"max_completion_tokens": 80}),
        ("api.openai.com", {"max_tokens": 7}, {"max_tokens": 7}),
        ("localhost", {}, {"max_tokens": 9}),
    ],
)
def test_the_limit_has_the_name_that_the_host_takes(host, fields, sent):
    endpoint = Endpoint("openai", f"https://{host}/v1", "small", fields)  # which sends nothing
    assert endpoint.request({"messages": []}, {}, 9, Session()).body == {"model": "small", "messages": [], **sent}
    assert [endpoint.limit(9)] == list(sent.values())


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
@pytest.mark.usefixtures("no_table_files")
def test_no_run_finds_another_s_prompts_in_the_server_s_cache(server, served, kind):
    for _ in range(2):
        served(f"model.server={kind}", "sampling.max_new_tokens=5,6", "prompts.limit=1")
    salts = [request.body["cache_salt"] for request in server.requests]
    assert (salts[::2], len(set(salts))) == (salts[1::2], 4)


def test_ollama_is_told_every_option_and_to_cut_nothing(server, served, prompts_file):
    server.pages["/api/version"] = {"version": "0.12.6"}
    server.script = [
        Answer("It is 4", reasoning="Perhaps 5"),
        Answer("One two three four five", finish_reason="length"),
        Answer("One two", finish_reason="length"),
    ]
    prompts = prompts_file(*({"prompt": text} for text in ("Sum it", "Count", "Count again", "word " * 9)))
    fields = ["model.fields.options.num_ctx=8", "model.fields.num_gpu=0", "model.fields.think=true"]
    results = served("model.server=ollama", prompts, HOT, "sampling.max_new_tokens=5", "sampling.stop=END", *fields)
    request = server.requests[0]
    options = request.body["options"]
    assert (request.path, type(options.pop("seed"))) == ("/api/chat", int)
    assert sampling_of(request) == {"truncate": False, "shift": False, "think": True, "options": options}
    assert options == {
        **{"temperature": 0.7, "top_p": 1, "top_k": 0, "min_p": 0, "num_predict": 5, "stop": ["END"]},
        **{"repeat_penalty": 1, "repeat_last_n": 2**20, "presence_penalty": 0, "frequency_penalty": 0},
        **{"num_ctx": 8, "num_gpu": 0},
    }
    assert list(results.turns["finish_reason"]) == ["stop", "length", "overflow", "overflow"]
    row = results.turns.iloc[0]
    assert list(row[["reasoning", "final_response", "context_tokens", "response_tokens"]]) == [
        "Perhaps 5",
        "It is 4",
        2,
        5,
    ]
    assert results.runs[0].manifest.batch_limit == 1


@pytest.mark.usefixtures("no_table_files")
def test_answers_to_prompts_that_ollama_may_have_cut_are_neither_made_nor_added_to(server, served):
    results = served("model.server=ollama")
    again = ("model.server=ollama", f"out={results.path}")
    manifest_file = results.runs[0].path / "manifest.json"
    manifest = json.loads(manifest_file.read_text())
    del manifest["sources"]  # as an earlier release wrote it
    manifest_file.write_text(json.dumps(manifest))
    assert len(served(*again).turns) == 6
    with pytest.raises(harness.InputError, match="let Ollama cut its prompts"):
        served(*again, HOT)

    server.pages["/api/version"] = {"version": "0.11.4"}
    with pytest.raises(harness.InputError, match=r"Ollama 0\.11\.4 cuts a prompt"):
        served("model.server=ollama")


def test_a_field_that_only_one_run_has_is_a_difference(served):
    plain, fielded = (served(*fields).runs[0] for fields in ([], ["model.fields.reasoning_effort=low"]))
    assert differing_keys(plain, fielded) == differing_keys(fielded, plain) == ["model.fields.reasoning_effort"]


@pytest.mark.usefixtures("no_table_files")
def test_samples_that_cannot_be_repeated_are_noted_with_the_run(served):
    results = served("model.server=sglang", "sampling.temperature=0,1", "prompts.limit=1")
    assert [any("cannot be repeated" in note for note in run.manifest.notes) for run in results.runs] == [False, True]


@pytest.mark.usefixtures("no_table_files")
def test_an_order_that_cannot_be_set_is_noted_with_the_run(served):
    results = served("model.server=vllm", HOT, "sampling.top_p=0.9", "sampling.min_p=0,0.1", "prompts.limit=1")
    assert [any("min_p before top_p" in note for note in run.manifest.notes) for run in results.runs] == [False, True]


def test_another_template_is_sent_as_text_with_its_stops(server, served):
    served("template=user_assistant", "prompts.limit=1", "prompts.answer_prefix=So")
    second = server.requests[1]
    answered = "SoYou said: USER: a one\nASSISTANT: So"
    assert second.prompt == f"USER: a one\nASSISTANT: {answered} \n\nUSER: a two\nASSISTANT: So"
    assert (second.path, second.body["stop"]) == ("/v1/completions", ["\nUSER:"])


def test_a_jinja_template_renders_without_a_tokenizer(server, served, tmp_path):
    file = tmp_path / "own.jinja"
    file.write_text("{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}")
    overrides = ["template=jinja", f"template.path={file}", "prompts.limit=1"]
    with pytest.raises(InputError, match=r"template\.kwargs\.eos_token"):
        served(*overrides)
    served(*overrides, "template.kwargs.eos_token='</s>'")
    assert (server.requests[0].prompt, server.requests[0].body["stop"]) == ("[user]a one</s>", ["</s>"])


def test_vllm_is_given_template_variables_and_goes_on_from_a_prefix(server, served):
    served("model.server=vllm", "prompts.limit=1", "prompts.answer_prefix=So", "template.kwargs.enable_thinking=false")
    body = server.requests[0].body
    assert body["messages"][-1] == {"role": "assistant", "content": "So"}
    assert (body["continue_final_message"], body["add_generation_prompt"]) == (True, False)
    assert body["chat_template_kwargs"] == {"enable_thinking": False}


def test_reasoning_is_kept_apart_from_the_answer_that_is_marked_and_remembered(server, served, prompts_file):
    server.reply = lambda request: Answer("It is 4", reasoning="Perhaps 5")
    results = served(prompts_file({"turns": ["2+2?", "Sure?"], "reference": ["4", "4"]}))
    row = results.turns.iloc[0]
    assert (row["reasoning"], row["final_response"], row["correct"]) == ("Perhaps 5", "It is 4", True)
    assert row["response"] == "<think>Perhaps 5</think>It is 4"
    assert results.turns["reasoning_tokens"].isna().all()
    assert server.requests[1].body["messages"][1]["content"] == "It is 4"


@pytest.mark.parametrize(
    ("header", "prefix", "is_reasoning"),
    [
        ("<bot><think>", "", True),
        ("<bot>", "<think>Well,", True),
        (None, "<think>", True),
        ("<bot><think></think>", "", False),
        (None, "", False),
    ],
)
@pytest.mark.usefixtures("no_table_files")
def test_reasoning_that_the_prompt_opens_and_the_limit_cuts_is_no_answer(
    server, served, prompts_file, tmp_path, header, prefix, is_reasoning
):
    server.reply = lambda request: Answer("Perhaps 4", finish_reason="length")
    overrides = [prompts_file({"prompt": "2+2? <think>", "reference": "4"}), "model.server=vllm"]
    if prefix:
        overrides.append(f"prompts.answer_prefix='{prefix}'")
    if header:
        file = tmp_path / "reasoner.jinja"
        file.write_text("{% for m in messages %}<user>{{ m.content }}{% endfor %}" + header)
        overrides += ["template=jinja", f"template.path={file}"]
    row = served(*overrides).turns.iloc[0]
    assert (row["final_response"], row["correct"]) == (("", False) if is_reasoning else ("Perhaps 4", True))


@pytest.mark.parametrize(
    ("kind", "path"),
    [("vllm", "/version"), ("ollama", "/api/version"), ("sglang", "/server_info"), ("sglang", "/get_server_info")],
)
@pytest.mark.usefixtures("no_table_files")
def test_each_kind_of_server_is_asked_for_its_version(server, served, kind, path):
    server.pages[path] = {"version": "1.2.3"}
    assert served(f"model.server={kind}", "prompts.limit=1").runs[0].manifest.versions["server"] == "1.2.3"


def test_batch_size_is_the_number_of_requests_at_once(server, served):
    all_open = threading.Barrier(3, timeout=30)
    server.reply = lambda request: f"Number {all_open.wait()}"
    results = served("runner.batch_size=3", "sampling.samples=2")
    assert (len(results.turns), server.most_at_once) == (12, 3)


def test_the_servers_version_slots_and_context_are_used(server, served):
    as_llama_cpp(server)
    server.reply = lambda request: Answer("Four words at most", finish_reason="length")
    results = served("model.server=llama.cpp")
    manifest = results.runs[0].manifest
    assert (manifest.versions["server"], manifest.versions["server_weights"]) == ("b42", "small.gguf")
    assert (manifest.batch_limit, server.requests[0].body["repeat_last_n"]) == (2, 8)
    assert list(results.turns["finish_reason"]) == ["length", "overflow"] * 3


def test_a_server_that_is_not_what_the_settings_say_is_found_out(server, served):
    as_llama_cpp(server)
    with pytest.raises(InputError, match=r"Use model\.server=llama\.cpp"):
        served("model.server=vllm")
    with pytest.raises(InputError, match="one model under several names"):
        served("model.server=llama.cpp", "model.name=small,large")
    assert not server.requests
    notes = " ".join(served("model.name=large", "prompts.limit=1", kind="llama.cpp").runs[0].manifest.notes)
    assert "sampling defaults of its own" in notes
    assert "serves small, and answers with that" in notes


@pytest.mark.usefixtures("no_table_files")
def test_a_run_resumes_at_a_new_address_but_not_on_other_weights(server, served, stop_after, tmp_path):
    as_llama_cpp(server)
    with stop_after(3):
        served("model.server=llama.cpp", "runner.batch_size=1")
    with MockServer() as moved:
        as_llama_cpp(moved, "/models/other.gguf")
        refused = harness.resume(tmp_path / "served0", [f"model.url={moved.url}"])
        assert "began on small.gguf" in refused.summary["error"].item()
        as_llama_cpp(moved, "/elsewhere/small.gguf")
        results = harness.resume(tmp_path / "served0", [f"model.url={moved.url}"])
    assert [request.prompt for request in moved.requests] == ["b two", "c one", "c two"]
    assert moved.requests[0].body["messages"][1]["content"] == "You said: b one"
    assert (results.summary["status"].item(), len(results.turns)) == ("done", 6)


def test_runs_that_one_name_got_from_two_models_are_warned_of(server, served, prompts_file):
    server.script = [Answer("Hi", model="small-1"), Answer("Hi", model="small-2")]
    results = served(prompts_file({"turns": ["Hi"]}), "sampling.max_new_tokens=5,6")
    assert any("with small-1 and small-2, so these runs are not of one model" in caveat for caveat in results.caveats)


@pytest.mark.usefixtures("unrendered_charts")
def test_two_addresses_are_two_runs_that_compare_by_their_texts(server, served):
    with MockServer(lambda request: "No" if request.prompt == "c two" else f"You said: {request.prompt}") as other:
        results = served(f"model.url={server.url},{other.url}")
    compared = harness.compare(results.path, baseline={"model.url": server.url})
    assert compared.comparison["same_response"].item() == pytest.approx(5 / 6)
    assert compared.comparison[["kl", "cache_bytes_ratio", "first_divergence_p50"]].isna().all(axis=None)


@pytest.mark.usefixtures("unrendered_charts")
def test_a_served_and_a_local_run_share_a_folder_and_are_not_taken_for_a_pair(served, run, words, tiny_folder):
    out = served(f"model.name={tiny_folder}", "sampling.max_new_tokens=4").path
    local = ["cache=window", "cache.budget=8", "sampling.max_new_tokens=4", "runner.compare=true"]
    results = run(words[3], *local, f"out={out}")
    assert results.comparison.empty
    assert list(results.summary["cache_bytes"].isna()) == [True, False]
    compared = harness.compare(out, baseline={"model.server": "openai"}).comparison
    assert (compared["paired_turns"].item(), compared["same_response"].item()) == (6, 0)
    assert compared[["kl", "cache_bytes_ratio"]].isna().all(axis=None)


@pytest.mark.usefixtures("no_table_files")
def test_verify_compares_texts_and_says_so(server, served, tmp_path, capsys):
    command = ["rerun", str(served().path), "--verify", f"model.url={server.url}"]
    assert main([*command, f"out={tmp_path}/same"]) == 0
    assert "Compared the texts of 6 turns of 1 run" in capsys.readouterr().out
    server.reply = lambda request: f"You said: {request.prompt.replace('b two', 'b too')}"
    assert main([*command, f"out={tmp_path}/other"]) == 1
    printed = capsys.readouterr().out
    assert "prompt b, turn 1, character 13 of the response" in printed
    assert "stored 'wo', now 'oo'" in printed


@pytest.mark.usefixtures("no_table_files")
def test_the_page_s_commands_repeat_the_runs(served, tmp_path):
    results = served("model.server=vllm", HOT, "sampling.top_k=5,9", "prompts.limit=1", "model.fields.min_p=null")
    commands = PageCommands(results)
    for number, command in enumerate((commands.as_typed(), commands.with_folder())):
        assert main([*shlex.split(command)[1:], "runner.report=false", f"out={tmp_path}/again{number}"]) == 0
        assert harness.load(tmp_path / f"again{number}").labels == results.labels


def test_a_dry_run_shows_the_first_request_and_sends_nothing(server, words, capsys):
    assert main([*words, "--dry-run"]) == 0
    printed = capsys.readouterr().out
    assert ("user: a one" in printed, "Disk: up to" in printed, "Weights" in printed) == (True, True, False)
    assert server.requests == server.looks == []


def test_streaming_prints_each_answer_in_turn(served, capsys):
    served("runner.stream=true", "prompts.limit=1")
    assert capsys.readouterr().out.split() == shlex.split("> a one You said: a one > a two You said: a two")


def test_no_command_on_a_server_loads_torch(server, words, tmp_path):
    out = tmp_path / "out"
    commands = [
        [*words, f"out={out}", "template=vicuna"],
        [*words, "--dry-run"],
        ["rerun", str(out), "--verify", f"model.url={server.url}", f"out={tmp_path}/again"],
        ["chat", *words[:3]],
    ]
    program = (
        "import json, sys; from harness.cli import main; "
        "print([main(command) for command in json.loads(sys.argv[1])], {'torch', 'transformers'} & set(sys.modules))"
    )
    ended = subprocess.run(
        [sys.executable, "-c", program, json.dumps(commands)], input="Hello\n", capture_output=True, text=True
    )
    assert ended.stdout.endswith("You said: Hello\n[0, 0, 0, 0] set()\n"), ended.stderr
