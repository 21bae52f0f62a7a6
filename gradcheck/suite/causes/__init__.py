"""From failures to their causes: reducing one to its trigger, and grouping many by theirs."""
