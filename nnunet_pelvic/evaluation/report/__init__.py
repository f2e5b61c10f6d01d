"""The report and the tables that `evaluate` writes."""
