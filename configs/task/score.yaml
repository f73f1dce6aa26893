kind: score
max_tokens: 4096 # read from each text
