# MATH-500 (Hendrycks and others), as OpenAI chose it from MATH's test set. Downloaded once.
dataset: HuggingFaceH4/MATH-500
revision: 6e4ed1a2a79af7d8630a6b768ec859cb5af4d3be
format: "{problem}\n\nWork through this step by step, and give your final answer in \\boxed{{}}."
id_field: unique_id
category_field: subject
