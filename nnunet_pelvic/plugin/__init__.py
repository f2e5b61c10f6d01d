"""What nnU-Net looks up by name. Imported at Python start-up, so it imports nothing itself."""
