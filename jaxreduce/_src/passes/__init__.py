"""Rewrites of users' programs."""
