"""Radiotherapy auto-contouring on stock nnU-Net v2.

Python imports this package at start-up to install the nnU-Net hook, so it imports nothing itself.
"""

__version__ = "0.1.0"
