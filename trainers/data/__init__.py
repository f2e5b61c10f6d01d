"""What a network is fed: cases, patches and augmentation."""
