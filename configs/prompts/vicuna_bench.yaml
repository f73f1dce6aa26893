# By LMSYS, under Apache-2.0. Downloaded once.
name: vicuna_bench
url: https://raw.githubusercontent.com/lm-sys/FastChat/0e6d3e4beaab66f4d3f93db72541a4abab8af28d/fastchat/llm_judge/data/vicuna_bench/question.jsonl
sha256: c248c5c98ba45bb0c2aadae2f270e643bd32679c6c306a3b2a503ac4254cdaa5
