# The 30 problems of AIME 2024. Downloaded once.
dataset: HuggingFaceH4/aime_2024
format: "{problem}\n\nWork through this step by step, and give your final answer in \\boxed{{}}."
