"""Tokenised examples on disk, made once and the same on every rank."""
