"""The DICOM node, its queue, and bulk retrieval."""
