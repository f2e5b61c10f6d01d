"""From a model and a CT to structures."""
