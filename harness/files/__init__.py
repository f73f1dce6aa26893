"""Users' files: their text, data and code, the limits on their size, and safe writing without secrets."""
