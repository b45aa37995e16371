"""Adapt a vision transformer to a set of slides by training LoRA weights with DINO.

The entry point is `run.adapt_encoder`. It needs the `adapt` extra.
"""
