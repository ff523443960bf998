"""From a command line and configs to validated jobs."""
