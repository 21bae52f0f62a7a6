"""Random programs whose true gradient is known, for testing the judge."""
