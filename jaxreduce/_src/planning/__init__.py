"""Decides what runs each collective. It uses no tracer, so every interface shares it."""
