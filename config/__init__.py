"""Settings, the pipeline file and local servers. Imports nothing else of Onceproof."""
