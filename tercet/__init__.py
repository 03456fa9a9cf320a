"""Tercet: a serving cluster for language and vision models."""
