"""Grids, masks, contours and the body outline."""
