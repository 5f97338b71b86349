"""Selects an implementation for each call, and emits it."""
