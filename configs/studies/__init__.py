"""Bundled studies."""
