# MT-Bench's protocol: each category has its temperature.
temperature: mt_bench
max_new_tokens: 1024
num_beams: 1
