batch_size: auto
chunk_size: 256 # prompt tokens that one conversation feeds in a step
stream: false
on_overflow: stop # truncate, continue
