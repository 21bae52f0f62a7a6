"""A table's call as a script in the engine's own API, from a record of what its rows do."""
