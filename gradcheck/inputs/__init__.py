"""Values for a model's inputs: checking those that a caller gives, and making up the rest."""
