"""Drives each task's conversations: a driver turns prompts into jobs for the engine, and outcomes into turns."""
