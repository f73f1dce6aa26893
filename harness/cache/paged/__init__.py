"""The paged KV cache that holds the keys and values of every conversation, under every strategy.

Shapes name their axes: `layers` are those of one `LayerGroup`, `rows` are conversations, `heads` are key-value heads,
and `group` is the query heads that share one. Bookkeeping is in numpy on the host, and only tensors are on the device.
"""
