"""Cases on disk, whatever their format: DICOM trees, zip files and mask folders."""
