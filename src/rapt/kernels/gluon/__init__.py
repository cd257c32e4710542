"""Gluon building blocks: barrier pipelines, TMA, shared-memory views and inline PTX."""
