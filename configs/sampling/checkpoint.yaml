# The model's own generation config fills every key that stays null.
from_checkpoint: true
temperature: null
top_k: null
top_p: null
min_p: null
repetition_penalty: null
max_new_tokens: null
min_new_tokens: null
