# The conversations are generated, so they replace any set, file or message that an earlier source names.
benchmark: memory
name: null
path: null
message: null
dataset: null
