"""Conversations and completions as ids with loss weights."""
