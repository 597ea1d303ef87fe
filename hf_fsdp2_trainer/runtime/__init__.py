"""Devices, ranks, signals and messages. Importing the package imports no torch."""
