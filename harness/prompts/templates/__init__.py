"""Conversation templates from tokenizers, FastChat and Jinja files, behind one type."""
