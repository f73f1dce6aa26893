"""The numbers and names that the strategies and the paged cache share."""

# Longer than any stream, and small enough for int64 arithmetic.
UNBOUNDED = 2**60
# Later than any position of a stream, in int32.
NEVER = 2**31 - 1
# The tokens that share a key channel's scale, and the channels that share a value's.
GROUP = 32
# The queries of a prompt whose scores, or whose mask, are in memory at once. Each is as long as the cache.
QUERY_TILE = 256
# The first tokens, which Expected Attention and KVzip keep without scoring them.
UNSCORED_SINKS = 4
# Ada-KV's safeguard: the share of its budget that a head keeps, however low its scores are.
SAFE_SHARE = 0.2
# What the paged cache can keep beside each token: the attention that it has drawn from all queries, and from the last.
TOTAL_ATTENTION = "total_attention"
LAST_ATTENTION = "last_attention"


# What it can log for a stream's last tokens.
QUERIES = "queries"
HIDDEN_STATES = "hidden_states"
