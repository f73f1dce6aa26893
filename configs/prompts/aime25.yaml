# The 30 problems of AIME 2025. Downloaded once.
dataset: math-ai/aime25
revision: 563bb8404243c5f09de6ec262f2db674fe5bce9b
format: "{problem}\n\nWork through this step by step, and give your final answer in \\boxed{{}}."
