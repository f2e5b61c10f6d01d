"""Exports to nnU-Net raw datasets, and predictions back to RTSTRUCT."""
