"""Find and link DICOM objects; read and write CT, structure sets and dose."""
