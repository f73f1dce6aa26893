# The needles are generated, so they replace any set, file or message that an earlier source names.
benchmark: needles
name: null
path: null
message: null
dataset: null
