"""What labels mean: protocols, name matching, overlap codes and annotated extents."""
