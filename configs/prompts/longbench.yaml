# THUDM's LongBench, in the Parquet copy that kvpress reads. prompts.subset is one of its 21 sets.
benchmark: longbench
dataset: Xnhyacinth/LongBench
