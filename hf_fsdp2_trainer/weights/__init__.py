"""Pretrained files in, Hugging Face folders out."""
