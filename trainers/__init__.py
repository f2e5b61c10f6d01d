"""Trainers, losses and augmentation."""
