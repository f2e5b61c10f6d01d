"""Pelvic U-Net and ResUNet3D."""
