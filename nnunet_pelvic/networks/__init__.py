"""Pelvic U-Net, ResUNet3D and nnU-Net's own two networks."""
